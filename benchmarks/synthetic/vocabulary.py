"""A made-up vocabulary with DeepSeek's special tokens."""

from converters.vocabulary import CONTROL, NORMAL, USER_DEFINED

LEADING_TOKENS = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"]
# Offsets into the block of added tokens that ends the vocabulary (id 128800 on, in Flash).
ADDED_TOKENS = {3: "<｜User｜>", 4: "<｜Assistant｜>", 21: "<think>", 22: "</think>", 25: "｜DSML｜"}
LETTERS = "etaoinshrdlucmfwypvbgkqjxz"
# A stand-in for plain chats. The real files' template also covers tools and kept reasoning.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}<｜User｜>{{ m.content }}<｜Assistant｜>"
    "{{ '<think>' if loop.last and enable_thinking else '</think>' }}"
    "{% else %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '' }}{% endif %}"
    "{% endfor %}"
)


def byte_symbols() -> list[str]:
    """The 256 characters that stand for bytes in byte-level BPE, in their usual id order."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [chr(c) for c in visible] + [chr(256 + i) for i in range(256 - len(visible))]


def merge_pairs(count: int) -> list[tuple[str, str]]:
    """Merges that grow lower-case words letter by letter, shortest first."""
    pairs: list[tuple[str, str]] = []
    stems = ["Ġ", *LETTERS]
    while len(pairs) < count:
        level = [(stem, letter) for letter in LETTERS for stem in stems]
        pairs += level
        stems = [stem + letter for stem, letter in level]
    return pairs[:count]


def vocabulary(size: int) -> tuple[list[str], list[int], list[str]]:
    """Returns the tokens, their types and the merges."""
    added, placeholders = (480, 800) if size > 2048 else (32, 0)
    symbols = byte_symbols()
    spare = size - len(LEADING_TOKENS) - len(symbols) - placeholders - added
    if spare < 1:
        raise ValueError(f"a vocabulary of {size} leaves no room for merges")
    pairs = merge_pairs(spare)
    plain = symbols + [left + right for left, right in pairs]
    tail = [ADDED_TOKENS.get(i - placeholders, f"<｜place▁holder▁no▁{i}｜>") for i in range(placeholders + added)]
    types = [CONTROL] * len(LEADING_TOKENS) + [NORMAL] * len(plain)
    types += [CONTROL if token.startswith("<｜") else USER_DEFINED for token in tail]
    return LEADING_TOKENS + plain + tail, types, [" ".join(pair) for pair in pairs]
