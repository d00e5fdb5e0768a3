"""Masks the credentials in a run's settings, since a report is meant to be sent around.

It works on text, so that it serves the settings of a live run and those in stored files alike.
"""

import re
from collections.abc import Mapping
from typing import Any

MASK = "***"

# These are matched against a name's words, as in "aws access key id".
_ALWAYS_SECRET = re.compile(
    r"pass ?(word|wd|phrase)|secret|credential|authorization|cookie|webhook|bearer"
    r"|(api|access|private) ?(key|token)|connection string|\b(pwd|pw|creds)\b"
)
_MAY_BE_SECRET = re.compile(r"(token|\bkey|\bauth|\bpass|\bpat|\bsig|\bsignature|\bdsn|\bjwt)s?\b")
# Models have tokens and keys of their own, such as pad_token, image_key and key_padding.
_OF_THE_MODEL = re.compile(
    r"\b(pad|bos|eos|unk|sep|cls|mask|start|end|stop|special|per|image|text|label|input|target"
    r"|output|stage|sort|monitor|metric|forward|backward|placeholder|class|instance|blank|first"
    r"|second) (token|key|pass)|(token|key)s? (ids?|value)$"
)
_OF_A_PROPERTY = re.compile(
    r" (size|length|dim|level|mode|type|mixer|mixing|pooling|embeddings?|padding|order|format)$"
)
_GENERATED = re.compile(r"[\w.]{0,12}[A-Za-z\d+-]{16}")  # Longer than a word of a vocabulary.
_NOTHING = re.compile(r"(True|False|None)?")
_NUMBERS = re.compile(r"[-+\d.e, \[\]()]*")

# A name and what leads to its value: --key …, '--key', …, ('key', …, 'key': … or key=….
_NAME = re.compile(
    r"""(?<![\w.-])--([\w.-]+)(?:=| +|['"], *)|[(\[]b?['"]([\w. -]+)['"], *"""
    r"""|(?<![\w.-])([\w.-]+)\\*['"]?(?: ?=|:(?!//)) *"""
)
# In {'name': 'HF_TOKEN', 'value': …}, one field names another.
_NAME_AS_VALUE = re.compile(r"""(?:name|key)['"]?[:=] *['"]?([\w.-]+(?: \w+(?![\w:=]))*)""", re.I)
# A stored setting may be cut off, so a value need not have its closing quote or bracket.
_VALUE = re.compile(
    r"""[b\\]*(?:'(?:\\.|[^'\\])*'?|"(?:\\.|[^"\\])*"?)|\w*[(\[{].*"""
    r"""|(?:(?:Bearer|Basic|Token) )?[^\s,;&'")\]}]*""",
    re.S,
)
_ENOUGH_TO_JUDGE = 200
_WITHOUT_NAME = re.compile(
    r"""(://[^\s/:'"]*:)(?!\d+(?:[/?,]|$))(?:\S{0,999}(?=@)|[^\s/'"]+$)"""  # A password.
    r"""|(https?://)[^\s/:@'"]+(?=@)"""  # A token in place of a user's name.
    r"""|(\bBearer )[^\s'"]+"""
)


def masked(settings: Mapping[str, Any]) -> dict[str, str]:
    """Each value as text, without anything that is named like a credential.

    Example:
        >>> masked({"hf_token": "abc", "max_tokens": 512, "db": {"url": "pg://me:abc@host"}})
        {'hf_token': '***', 'max_tokens': '512', 'db': "{'url': 'pg://me:***@host'}"}
    """
    return {
        name: MASK if _is_secret(name, str(value)) else _masked_inside(str(value))
        for name, value in settings.items()
    }


def without_secrets(settings: Mapping[Any, Any]) -> dict[Any, Any]:
    """A copy in which only the values that hold a credential have become text."""
    copy = dict(settings)
    for name, value in settings.items():
        if isinstance(value, dict) and "value" not in value and not _is_secret(str(name), "{}"):
            copy[name] = without_secrets(value)
        elif (text := masked({str(name): value})[str(name)]) != str(value):
            copy[name] = text
    return copy


def _masked_inside(text: str) -> str:
    text = _WITHOUT_NAME.sub(rf"\1\2\3{MASK}", text)
    # The name may come before or after its value, so all values go if any name is a credential's.
    hides_values = any(_is_secret(name, MASK) for name in _NAME_AS_VALUE.findall(text))
    kept, end = [], 0
    for found in _NAME.finditer(text):
        name, start = "".join(found.groups("")), found.end()
        is_secret = _is_secret(name, _value_at(text, start, start + _ENOUGH_TO_JUDGE).strip("'\""))
        if start >= end and (is_secret or (hides_values and name.lower().endswith("value"))):
            kept.append(text[end:start])
            end = start + len(_value_at(text, start, len(text)))
    return MASK.join([*kept, text[end:]])


def _value_at(text: str, start: int, stop: int) -> str:
    return found[0] if (found := _VALUE.match(text, start, stop)) else ""


def _is_secret(name: str, value: str) -> bool:
    words = " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()
    is_number, is_property = _NUMBERS.fullmatch(value), _OF_A_PROPERTY.search(words)
    if _ALWAYS_SECRET.search(words):
        return not (_NOTHING.fullmatch(value) or (is_number and is_property))
    if not _GENERATED.match(value):
        words = "" if is_property else _OF_THE_MODEL.sub("", words)
    return bool(_MAY_BE_SECRET.search(words)) and not (is_number or _NOTHING.fullmatch(value))
