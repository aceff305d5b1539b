"""Takes ids, clock times, durations and token counts out of a text. Any other number stays."""

import re
import string

from loopwarden.model.jsontext import from_text, to_text

# Each pattern runs only on text that has one of its telltales, which is far cheaper to look for
# than the pattern itself. Most are looked for in the text's outline: 0 for digits, a for letters.
# They are looked for in a str, byte for character, where `in` takes a fifth of the time.
_OUTLINE = bytes.maketrans((string.digits + string.ascii_letters).encode(), b"0" * 10 + b"a" * 52)
ZEROS = bytes.maketrans(string.digits.encode(), b"0" * 10)

_UUID = re.compile(rb"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){2,3}-[0-9a-fA-F]{12}")
_RANDOM_WORD = re.compile(
    rb"0x[0-9a-fA-F]{6,}|(?=[0-9]*[a-f])[0-9a-f]{7,}|(?=.{8})[A-Za-z]*[0-9]+[A-Za-z]+[0-9].*"
)
_WORD_OUTLINE = bytes(code if code in b"0a" else ord(" ") for code in _OUTLINE)
_MIXED_WORD_END = re.compile(rb"0(?:a|(?<=a0)|0{11})[0a]*+")
_SHORTEST_PREFIXED_ID, _LONGEST_ID = 12, 256
_NAMED_ID = re.compile(
    rb"(?:[iI](?:(?<![A-Za-z].)|(?<=[a-z]I)|(?<=\b[pP].)|(?<=uu.))[dD]|nonce|etag)"
    rb"(?:\\?[\"']?\s?[:=#]\s?\\?[\"']?[\w.\-]+|\s#?[\w.\-]*[0-9][\w\-]*)"
)
_ID_TELLTALE = re.compile(r"id(?:[\"'\\:=#]| [:=#]| \S{0,40}[0-9])", re.ASCII)
_TEMPORARY_FILE = re.compile(rb"/tmp\.?[\w\-]{6,}")
_CLOCK = re.compile(
    rb"[0-9](?:[0-9]{3}[-/][0-9]{2}[-/][0-9]{2}[T ][0-9]{2}|(?<![0-9:][0-9])[0-9]?)"
    rb":[0-5][0-9](?::[0-9]{2}(?:[.,][0-9]+)?)?(?![0-9:])"
    rb"(?:Z|[+-][0-9]{2}:?[0-9]{2}| ?[AaPp][Mm]\b)?"
)
_HEX_ID_OR_UNIX_TIME = re.compile(
    rb"(?<![0-9A-Za-z])((?=[0-9]*+[a-f])[0-9a-f]{11,}+)(?![0-9A-Za-z])"
    rb"|1(?<![0-9]1)[5-9][0-9]{8}(?:[0-9]{3}){0,3}(?:\.[0-9]+)?(?![0-9])"
)
_DURATION = re.compile(
    rb"0(?<![\w.]0)(?:[0-9]*+(?:[.,][0-9]++)? ?"
    rb"(?:(?:milli|micro|nano)?seconds?|m?secs?|minutes?|mins?|hours?|tokens|[mnu]?s|h"
    rb"|m(?= ?[0-9]+(?:\.[0-9]+)?s)|" + "µs|秒|毫秒".encode() + rb")(?![A-Za-z]) ?)+"
)
_TIME_WORDS = (
    *("time", "elapsed", "duration", "took", "latency", "tokens"),
    *("_ms", '"ms', "_sec", "_at"),
)
_TIME_VALUE = re.compile(
    r"(?:stamp|onds?|s)?(?:[_ ]?(?:ms|s|us|taken|seconds|used|left|remaining|so far)){0,2}"
    r"\\?[\"']?\s?[:= ]\s?\\?[\"']?[0-9][0-9.]*m?",
    re.ASCII,
)
_INCIDENTAL = frozenset(
    {
        "nonce",
        "idempotencykey",
        "toolcallid",
        "thought",
        "reasoning",
        "explanation",
        "justification",
    }
)
_INCIDENTAL_TELLTALE = re.compile(
    r'"(?:nonce|idempot|tool_?[cC]|thought|expla|justif|descr|memo|note|reason|comment)'
)
_TIMEOUT = re.compile(rb"imeout\w{0,12}\W{1,4}[0-9][0-9._e+]*")
_ATTEMPT = re.compile(
    rb"\b(?:(?:attempt|retry|try|pass|round|iteration|turn|revision|draft)\W{1,3}[0-9]+"
    rb"|step [0-9]+(?=:)|v[0-9]+\b(?![./]\w))",
    re.IGNORECASE,
)
_ATTEMPT_TELLTALE = re.compile(
    rb"(?i)0(?:(?<=v0)|(?<=[tysdnp]\W0)|(?<=[tysdnp]\W\W0)|(?<=[tysdnp]\W\W\W0))"
)


def without_noise(text: bytes) -> bytes:
    outline = text.translate(_OUTLINE).decode("latin-1")
    has_digits = "0" in outline
    text = _without_times(text, outline) if has_digits else text
    if has_digits and "-" in outline and outline.count("-") >= 3:
        text = _UUID.sub(b"~", text)
    lowered = text.lower().decode("latin-1")
    if _ID_TELLTALE.search(lowered) or "nonce" in lowered or "etag" in lowered:
        text = _NAMED_ID.sub(b"~", text)
    if "/tmp" in lowered:
        text = _TEMPORARY_FILE.sub(b"~", text)
    if has_digits and ("0a" in outline or "a0" in outline):
        text = _without_random_words(text)
    return text


def _without_times(text: bytes, outline: str) -> bytes:
    if "0:00" in outline:
        text = _CLOCK.sub(b"~", text)
    if "0000000000" in outline:
        # An id may hold such digits by chance, and must stay whole to be known as an id.
        text = _HEX_ID_OR_UNIX_TIME.sub(lambda found: found[1] or b"~", text)
    if "0a" in outline or "0 a" in outline or not text.isascii():
        # A pattern that starts with one fixed character is searched for far faster.
        durations = [found.span() for found in _DURATION.finditer(text.translate(ZEROS))]
        text = _blanked(text, durations) if durations else text
    lowered = text.lower().decode("latin-1")
    spans = []
    for word in _TIME_WORDS:
        at = lowered.find(word) if word in lowered else -1
        while at >= 0:
            if value := _TIME_VALUE.match(lowered, at + len(word)):
                spans.append(value.span())
            at = lowered.find(word, at + 1)
    return _blanked(text, sorted(spans)) if spans else text


def _without_random_words(text: bytes) -> bytes:
    outline, spans = text.translate(_WORD_OUTLINE), []
    for found in _MIXED_WORD_END.finditer(outline):
        start, end = outline.rfind(b" ", 0, found.start()) + 1, found.end()
        if end - start >= 7 and (
            _RANDOM_WORD.fullmatch(text, start, end)
            or (end - start >= _SHORTEST_PREFIXED_ID and text[start - 1 : start] == b"_")
        ):
            spans.append((start, end))
    # A long text that is mostly such words is encoded content, as in Base64, and no id.
    if len(text) > _LONGEST_ID and 2 * sum(end - start for start, end in spans) > len(text):
        return text
    return _blanked(text, spans) if spans else text


def _blanked(text: bytes, spans: list[tuple[int, int]]) -> bytes:
    kept, start = [], 0
    for begin, end in spans:
        kept.append(text[start:begin])
        start = max(start, end)
    return b"~".join([*kept, text[start:]])


def without_attempt_numbers(text: bytes) -> bytes:
    """Counting the tries makes neither an error nor a message new."""
    return _ATTEMPT.sub(b"~", text) if _ATTEMPT_TELLTALE.search(text.translate(ZEROS)) else text


def without_timeouts(args: bytes) -> bytes:
    """To allow more time is not to ask something else."""
    return _TIMEOUT.sub(b"imeout", args)


def without_incidental_arguments(args: str) -> str | None:
    """The arguments less those that label a call and don't change it; None if there are none."""
    if not _INCIDENTAL_TELLTALE.search(args):
        return None
    fields = from_text(args)
    if not isinstance(fields, dict):
        return None
    labels = {key for key in fields if key.lower().replace("_", "") in _INCIDENTAL}
    if "command" in fields or "cmd" in fields:
        labels |= {"description"} & fields.keys()
    is_payment = "amount" in fields or "memo" in fields
    if is_payment and any(key.startswith(("order", "charge", "payment")) for key in fields):
        labels |= {"description", "memo", "note", "reason", "comment"} & fields.keys()
    rest = {key: value for key, value in fields.items() if key not in labels}
    return to_text(rest) if labels and rest else None
