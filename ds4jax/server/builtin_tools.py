"""Tools that an API defines and its clients run. The model was not trained on them, so each becomes a function."""

from ds4jax.server.errors import Json

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
TEXTS, WHOLES = {"type": "array", "items": TEXT}, {"type": "array", "items": WHOLE}


def _function(description: str, required: Json, **optional: Json) -> Json:
    parameters = {"type": "object", "properties": required | optional, "required": list(required)}
    return {"description": description, "parameters": parameters}


def _editor(description: str, *commands: str, **more: Json) -> Json:
    texts = dict.fromkeys(("path", "file_text", "old_str", "new_str", "insert_text"), TEXT)
    command = {"enum": ["view", "create", "str_replace", "insert", *commands]}
    return _function(description, {"command": command}, **texts, insert_line=WHOLE, view_range=WHOLES, **more)


# By type, without its date.
ANTHROPIC = {
    "bash": _function("Runs a command in a shell that keeps its state.", {"command": TEXT}),
    "text_editor": _editor("Views, creates and edits files."),
    "memory": _editor("Keeps notes in files under /memories.", "delete", "rename", old_path=TEXT, new_path=TEXT),
}
# By type. A call is an item of the type `TYPE_call`, which has the arguments in the field named here.
OPENAI = {
    "tool_search": ("arguments", _function("Finds further tools.", {"query": TEXT})),
    "local_shell": ("action", _function("Runs a program.", {"command": TEXTS}, working_directory=TEXT)),
    "shell": ("action", _function("Runs shell commands in turn.", {"commands": TEXTS}, timeout_ms=WHOLE)),
    "apply_patch": (
        "operation",
        _function(
            "Changes a file. In `diff`, `@@` begins a hunk, and each line begins with `+`, `-` or a space.",
            {"type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": TEXT},
            diff=TEXT,
        ),
    ),
}
