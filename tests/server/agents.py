"""Runs the four coding agents against the server, with a script for a model and DeepSeek's chat format.

npm install --prefix FOLDER @anthropic-ai/claude-code @openai/codex opencode-ai @earendil-works/pi-coding-agent
python -m tests.server.agents FOLDER [AGENT ...]

Each runs a command, reads a picture, writes a long file and answers. It has an empty environment and a dummy key, in a
network namespace with only loopback. The set-ups are those of docs/agents.md, with images switched on. It needs
Node.js 22, `unshare` and `ip`.
"""

import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ds4jax.chat.service import Service
from ds4jax.text import Tokenizer, chat_format
from tests.chat.markup import block, invoke, parameter
from tests.chat.scripted import ScriptedBackend
from tests.server.scripted import Scripted, Server
from tests.text.conftest import deepseek_vocabulary

KEY, CONTEXT, TASK, DONE = "dummy-key", 1_000_000, "Do the three steps.", "All three steps are done."
PICTURE = Path(__file__).parents[2] / "docs/page.png"
LONG = "".join(f'line {i}: "é" <b>\n' for i in range(60))
COMMAND, COMMAND_OUTPUT, NOTE = "echo loop-$((6*7))", "loop-42", "[An image is left out here"


def claude(url, home, work):
    environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_MODEL": "ds4jax"}
    environment |= {"CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT), "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    calls = [("Bash", {"command": COMMAND}), ("Read", {"file_path": f"{work}/picture.png"})]
    calls.append(("Write", {"file_path": f"{work}/long.txt", "content": LONG}))
    return ["claude", "-p", TASK, "--allowedTools", "Bash,Read,Write"], environment, calls


def codex(url, home, work):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(
        f'model = "ds4jax"\nmodel_provider = "ds4jax"\nmodel_context_window = {CONTEXT}\nweb_search = "disabled"\n'
        f'[model_providers.ds4jax]\nname = "ds4jax"\nbase_url = "{url}/v1"\nwire_api = "responses"\n'
        'env_key = "DS4JAX_API_KEY"\n'
    )
    calls = [("exec_command", {"cmd": COMMAND}), ("view_image", {"path": f"{work}/picture.png"})]
    calls.append(("exec_command", {"cmd": f"cat > long.txt <<'END'\n{LONG}END"}))
    words = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK]
    return words, {"DS4JAX_API_KEY": KEY}, calls


def opencode(url, home, work):
    model = {
        "limit": {"context": CONTEXT, "output": 32768},
        "modalities": {"input": ["text", "image"], "output": ["text"]},
    }
    provider = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": f"{url}/v1", "apiKey": KEY}}
    (folder := home / ".config/opencode").mkdir(parents=True)
    (folder / "opencode.json").write_text(json.dumps({"provider": {"ds4jax": provider | {"models": {"local": model}}}}))
    calls = [("bash", {"command": COMMAND, "description": "A sum"}), ("read", {"filePath": f"{work}/picture.png"})]
    calls.append(("write", {"filePath": f"{work}/long.txt", "content": LONG}))
    return ["opencode", "run", "--model", "ds4jax/local", TASK], {}, calls


def pi(url, home, work):
    model = {"id": "local", "reasoning": True, "contextWindow": CONTEXT, "maxTokens": 32768, "input": ["text", "image"]}
    provider = {"api": "openai-completions", "baseUrl": f"{url}/v1", "apiKey": KEY, "models": [model]}
    provider["compat"] = {"thinkingFormat": "qwen-chat-template"}
    (folder := home / ".pi/agent").mkdir(parents=True)
    (folder / "models.json").write_text(json.dumps({"providers": {"ds4jax": provider}}))
    calls = [("bash", {"command": COMMAND}), ("read", {"path": "picture.png"})]
    calls.append(("write", {"path": "long.txt", "content": LONG}))
    return ["pi", "--provider", "ds4jax", "--model", "local", "-p", TASK], {}, calls


def run(set_up, programs, folder):
    """Returns what went wrong."""
    home, work, prompts = folder / "home", folder / "work", []
    home.mkdir(), work.mkdir(), shutil.copy(PICTURE, work / "picture.png")
    tokenizer = Tokenizer(vocabulary := deepseek_vocabulary(), "deepseek4")

    def answer(request):
        prompt = tokenizer.decode(request.prompt, special=True)
        reasoning = "The next step.</think>" * prompt.endswith("<think>")
        if "### Available Tool Schemas" not in prompt:  # for a title, say
            return f"{reasoning}Steps"
        prompts.append(request.prompt)
        if (step := prompt.count("<tool_result>")) >= len(calls):
            return reasoning + DONE
        return reasoning + block(invoke(calls[step][0], *(parameter(*item) for item in calls[step][1].items())))

    backend = ScriptedBackend(
        tokenizer, chat := chat_format(tokenizer, vocabulary, "deepseek4"), answer, context=CONTEXT
    )
    server = Server((service := Service(backend, tokenizer, chat), Scripted()), api_keys=(KEY,))
    words, environment, calls = set_up(server.url, home, work)
    path = os.pathsep.join([str(programs), str(Path(shutil.which("node")).parent), os.defpath])
    options = {"cwd": work, "env": environment | {"PATH": path, "HOME": str(home)}, "stdin": subprocess.DEVNULL}
    options |= {"capture_output": True, "text": True, "timeout": 180}
    version, ended = (subprocess.run(own, **options) for own in ([words[0], "--version"], words))
    metrics = server.ask("/metrics", headers={"x-api-key": KEY}).text
    server.close(), service.close()
    last, written = tokenizer.decode(prompts[-1]) if prompts else "", work / "long.txt"
    checks = {
        "its answer": DONE in ended.stdout,
        "the command's output": COMMAND_OUTPUT in last,
        "the picture's note": NOTE in last,
        "the long file": written.exists() and written.read_text() == LONG,
        "no refusal": 'status="400"' not in metrics and 'status="500"' not in metrics,
    }
    missing = [name for name, holds in checks.items() if not holds]
    kept = sum(after[: len(before)] == before for before, after in itertools.pairwise(prompts))
    print(f"{words[0]} {version.stdout.strip()}: {len(prompts)} turns, {kept} on the prefix before; lacking: {missing}")
    if missing:
        print(ended.stdout[-1000:], ended.stderr[-1500:], last.partition(TASK)[2][-2500:], sep="\n---\n")
    return missing


def main(folder, *names):
    if "INSIDE_NAMESPACE" not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "tests.server.agents", folder, *names]
        return subprocess.run(command, env=os.environ | {"INSIDE_NAMESPACE": "1"}).returncode
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    failures = []
    for set_up in (own for own in (claude, codex, opencode, pi) if own.__name__ in names or not names):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            failures += run(set_up, Path(folder, "node_modules/.bin").absolute(), Path(scratch))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
