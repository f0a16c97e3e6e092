"""Escaping of user-provided strings for terminals and spreadsheets."""

import re

_URL_PASSWORD = re.compile(r"(:/+[^\s:/]*:).*@")  # the password may contain any character
_BARE_PASSWORD = re.compile(r"(\w:)(?![/\\])\S*@")
_PASSWORD_PARAMETER = re.compile(r"(password=)\S+", re.IGNORECASE)
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
# A spreadsheet converts these to numbers, dates or booleans. It displays short integers unchanged.
_MONTH = (
    "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    "(uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
)
_CONVERTED_TEXT = re.compile(
    rf"(?!(0|[1-9]\d{{0,10}})$)(?=.*\d)([\d.,:/%+$€£() -]|(?<=\d)e|[ap]m|{_MONTH})+|true|false",
    re.IGNORECASE,
)


def sanitize_text(text: str) -> str:
    """Replace control characters and surrogate escapes in `text` with question marks."""
    return "".join(character if character.isprintable() else "?" for character in text)


def redact_passwords(text: str, *, require_scheme: bool = True) -> str:
    """Replace the password of each database URL in `text` with asterisks.

    Without `require_scheme`, this also matches ``user:password@``, and some file names.
    """
    text = _PASSWORD_PARAMETER.sub(r"\1***", _URL_PASSWORD.sub(r"\1***@", text))
    return text if require_scheme else _BARE_PASSWORD.sub(r"\1***@", text)


def escape_spreadsheet_cell(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate or convert it."""
    return "'" * bool(_FORMULA.match(text) or _CONVERTED_TEXT.fullmatch(text)) + text
