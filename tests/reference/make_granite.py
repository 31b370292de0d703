"""Writes granite.json: what `transformers` computes for Granite in float32 on a CPU.

PyTorch is no dependency of ds4jax, so run this in a scratch environment. It needs about 8 GB of RAM.

    python3 -m venv ../scratch
    ../scratch/bin/pip install torch transformers
    ../scratch/bin/python tests/reference/make_granite.py
"""

import json
from importlib.metadata import version
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
REVISION = "0da7a48b0276d500ce5922fd2b33944091fc6c09"
HERE = Path(__file__).parent
MAX_TOKENS = 32

# Each chat has a system message, because the template's default one holds today's date.
CHATS = {
    "fact": ("You are a helpful assistant.", "What is the capital of Australia?"),
    "explanation": ("You explain science to children.", "Why is the sky blue?"),
    "code": ("You are a Python programmer. Answer with code only.", "Write a function that reverses a string."),
    "arithmetic": ("Work step by step.", "A box holds 12 eggs. How many eggs are in 17 boxes?"),
    "german": ("Antworte auf Deutsch, mit Emojis.", "Grüß dich! 😀 Was kann ich in München unternehmen? 🥨"),
}
STRINGS = [
    "",
    "Hello, world!",
    "a  7",
    "It's 12345.67, and they'LL pay -0.5e10",
    "x = f(y);\n\n    return\t\tz",
    "  leading and trailing   ",
    "one\r\ntwo\rthree\n\n\n",
    "你好，world 世界。こんにちは",
    "caf\u00e9 cafe\u0301 \ufb01n",
    "👩\u200d👩\u200d👧 🇳🇴 😀",
    "Привет, مرحبا नमस्ते ١٢٣",
    "\x00\x1b[0m\x7f\u00a0\u2028\ufeff\ufffd",
    "a < b && c > d",
    "<|start_of_role|>user<|end_of_role|> see <filename><|end_of_text|>\n",
]


def answer(model, tokenizer, name, system, user):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    result = model.generate(
        **prompt, max_new_tokens=MAX_TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    prompt_ids = prompt["input_ids"][0].tolist()
    greedy_ids = result.sequences[0, len(prompt_ids) :].tolist()
    top = torch.cat(result.logits).topk(5)  # [steps, 5]
    return {
        "name": name,
        "messages": messages,
        "prompt_ids": prompt_ids,
        "greedy_ids": greedy_ids,  # with the stop token, if the answer ended
        "text": tokenizer.decode(greedy_ids, skip_special_tokens=True),
        "top_ids": top.indices[0].tolist(),
        "top_logits": top.values[0].tolist(),
        "smallest_margin": (top.values[:, 0] - top.values[:, 1]).min().item(),  # between the best two, at any step
    }


def perplexity(model, tokenizer, name):
    """No BOS is added, and every token but the first is scored."""
    ids = torch.tensor([tokenizer.encode((HERE / name).read_text(encoding="utf-8"), add_special_tokens=False)])
    loss = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
    return {"file": name, "tokens": ids.shape[1], "value": loss.exp().item()}


def encodings(tokenizer, text):
    return {
        "text": text,
        "ids": tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True),
        "special_ids": tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False),
    }


@torch.inference_mode()
def main():
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
    model = AutoModelForCausalLM.from_pretrained(MODEL, revision=REVISION, dtype=torch.float32)
    reference = {
        "model": MODEL,
        "revision": REVISION,
        "versions": {name: version(name) for name in ("torch", "transformers", "tokenizers")},
        "chats": [answer(model, tokenizer, name, *chat) for name, chat in CHATS.items()],
        "perplexity": perplexity(model, tokenizer, "prose.txt"),
        "strings": [encodings(tokenizer, text) for text in STRINGS],
    }
    (HERE / "granite.json").write_text(to_json(reference), encoding="utf-8")


def to_json(reference):
    """One line for each chat and string, where `indent` would give one for each id."""
    fields = []
    for key, value in reference.items():
        if isinstance(value, list):
            fields.append(f'  "{key}": [\n' + ",\n".join(f"    {json.dumps(row)}" for row in value) + "\n  ]")
        else:
            fields.append(f'  "{key}": {json.dumps(value)}')
    return "{\n" + ",\n".join(fields) + "\n}\n"


if __name__ == "__main__":
    main()
