import pytest

CLUSTER = "--layer-split", "auto", "--coordinator", "127.0.0.1:1", "--processes", "2", "--process-id"


def test_stratas_flags_reach_the_plan(command, tiny_granite):
    result = command(
        "plan", tiny_granite, "--cpu", "--max-context", 3000, "--prefill", "auto:32768", "--layer-split", "auto"
    )
    assert result.status == 0 and "context of 3,000 tokens" in result.out and "chunks of 3,000" in result.out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "--layer-split", "0"], "--layer-split 0 leaves a card with no layer"),
        (["plan", "--coordinator", "127.0.0.1"], "a host and a port"),
        (["plan", *CLUSTER[:-1]], "go together"),
        (["plan", *CLUSTER, "2"], "less than --processes"),
        *(([name, *CLUSTER, "0"], "runs in one process") for name in ("doctor", "run")),
    ],
)
def test_refusals(refusal, words, message):
    assert message in refusal(2, *words)
