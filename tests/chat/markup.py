"""DSML and Qwen's markup, spelled out apart from the code under test."""

TOOLS = [
    {
        "name": "forecast",
        "description": "The weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer"}},
            "required": ["city"],
            "additionalProperties": False,
            "$defs": {"city": {"type": "string", "maxLength": 2000}},
        },
    },
    {"name": "clock"},
]


def parameter(key, value, string="true"):
    return f'<｜DSML｜parameter name="{key}" string="{string}">{value}</｜DSML｜parameter>'


def invoke(name, *parameters):
    return f'<｜DSML｜invoke name="{name}">\n' + "\n".join(parameters) + "\n</｜DSML｜invoke>\n"


def block(*invokes):
    return f"\n\n<｜DSML｜tool_calls>\n{''.join(invokes)}</｜DSML｜tool_calls>"


def call(name="f", **texts):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


OSLO = invoke("forecast", parameter("city", "Oslo"), parameter("days", "30", "false"))
OSLO_CALL = ("forecast", {"city": "Oslo", "days": 30})
OSLO_JSON = '{"name": "forecast", "arguments": {"city": "Oslo", "days": 30}}'
CLOCK, CLOCK_CALL, CLOCK_JSON = invoke("clock"), ("clock", {}), '{"name": "clock", "arguments": {}}'
