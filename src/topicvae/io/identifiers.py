"""Find and mask e-mail addresses, phone numbers, card numbers and IBANs in texts.

The patterns need no country. Each match has a bounded length, so masking takes linear time.
"""

import re
from collections.abc import Callable

PLACEHOLDERS = ("[email]", "[iban]", "[card]", "[phone]")
CONTEXT_LENGTH = 40  # the number of characters before a number that are searched for a keyword

# Maps other digits, spaces and punctuation to ASCII. It preserves offsets, unlike NFKC normalization.
_ASCII_TABLE = {
    **{zero + digit: str(digit) for zero in (0x660, 0x6F0, 0x966, 0x9E6, 0xE50, 0xFF10) for digit in range(10)},
    **{ord(character): chr(ord(character) - 0xFEE0) for character in "＋＠（）．－：＃"},
    **dict.fromkeys(map(ord, "‐‑‒–—−"), "-"),
    **dict.fromkeys(map(ord, "\xa0\u2009\u202f\u3000"), " "),
}

# Excludes the scripts in which an address can adjoin a word: Thai to Burmese, Chinese, Japanese and Korean.
_LETTER = r"[^\W\u0e00-\u109f\u3000-\ud7ff]"
_EMAIL = re.compile(
    rf"(?<!{_LETTER}){_LETTER}(?:{_LETTER}|[.+%'-]){{0,63}}+(?:@|%40| ?[\[(]at[\])] ?)(?!\dx\.)"
    rf"(?:(?:{_LETTER}|-){{1,63}}+(?:\.| ?[\[(]dot[\])] ?)){{1,8}}(?:(?![\d_]){_LETTER}){{2,24}}",
    re.IGNORECASE,
)
_EMAIL_MARKER = re.compile(r"@|%40|[\[(](?i:at)[\])]")
_SEVEN_DIGITS = re.compile(r"\d(?:[ ()./-]{0,3}+\d){6}")

_IBAN = re.compile(
    r"(?<![a-z\d])[a-z]{2}\d\d(?:[a-z\d]{11,30}|(?: [a-z\d]{4}){1,6} (?=[a-z]{0,3}\d)[a-z\d]{4}(?: \d[a-z\d]{0,2})?)"
    r"(?![a-z\d])",
    re.IGNORECASE,
)
_CARD = re.compile(
    r"(?<!\d)(?<!\d\.)(?=[3-689]|2[2-7])"
    r"(?:\d{4}(?P<separator> - |[ .-]|  )(?:\d{6}(?P=separator)\d{4,5}|\d{4}(?P=separator)\d{4}(?P=separator)\d{3,4}"
    r"(?:(?P=separator)\d{3})?)|\d{13,19})(?!\d)"
)

_GAP = r"(?:\)[ ]?-?|[ ]?\(|[ ][/-][ ]|[ ./-])?"
_PHONE_START = r"(?=[\d(+])(?:(?=[(+])|(?<![A-Za-z\d_$€£¥₹])(?<!\d[.-])(?<![A-Z]-))"
_PHONE_END = r"(?![.:-]?\d|,\d\d\b|[A-Za-wyz_]|[ ]?(?:[$€£¥₹%元円원]|(?i:usd|eur|gbp|euros?|dollars?|bytes)\b))"
_OTHER_NUMBER = r"""(?P<other>
    \d\d?[./-]\d\d?[./-](?:19|20)\d\d | (?:19|20)\d\d[./-][01]?\d[./-][0-3]?\d          # a date
    | (?:19|20)\d\d(?:(?:[ ]?[/-][ ]?|[ ])(?:19|20)\d\d){1,9}                           # years
    | [12]?\d?\d(?:\.(?:[12]\d\d|[1-9]?\d)){3} | \d\d?\.\d(?:\.\d{1,5}){1,2}            # an IP address, a version
    | [+]?\d{1,3}\.\d{1,8} | 0\.\d{1,20}                                                # a decimal number
)"""
_FORMATTED_PHONE = re.compile(
    rf"""{_PHONE_START}(?:{_OTHER_NUMBER}
    | (?:\+?1[ .-]?)?(?:\(\d{{3}}\)[ -]?|[2-9]\d\d[ ./-]|[2-9]\d\d(?=\d{{3}}-))\d{{3}}[ .-]\d{{4}}  # 555-010-0123
    | (?:\((?=\+?\d{{1,5}}\)))?(?:\+[ ]?\(?|00[ ]?)[1-9](?:{_GAP}\d){{7,14}}            # +44 (0)20 7946 0958
    | (?:[178][ -]?)?\((?!(?:19|20)\d\d)\d{{2,5}}\)[ -]?\d(?:[ .-]?\d){{4,8}}           # (11) 91234-5678
    | 0(?![0.-]|\d{{4}}-\d{{4}}\b|[ ]\d[ ])(?:{_GAP}\d){{8,12}}                         # 020 7946 0958
    | 1[3-9]\d[ -]\d{{4}}[ -]\d{{4}} | [6-9]\d{{4}}[ -]\d{{5}}                          # China, India
    | [1-9]\d[ -](?:9[ ]?)?\d{{4}}[ -]\d{{4}}                                           # Brazil, Mexico
    | (?:[78][ -])?[1-9]\d\d?[ -]\d{{2,3}}[ -]\d\d[ -]\d\d                              # Russia, Spain, Denmark
    | [4-9]\d\d[ -]\d{{3}}[ -](?!000)\d{{3}}                                            # Poland, Portugal
    | [2-9]\d{{9}} | [178][2-9]\d{{9}}                                                  # no separators
    ){_PHONE_END}""",
    re.VERBOSE,
)
_ANY_PHONE = re.compile(rf"{_PHONE_START}(?:{_OTHER_NUMBER}|\d(?:{_GAP}\d){{6,14}}){_PHONE_END}", re.VERBOSE)
_PHONE_KEYWORD = re.compile(
    r"(?:(?<!\[)\b(?:(?:tele|cell)?phone|t[eé]l(?:[eé](?:f|ph)\w*)?|ph|mob(?:ile?)?|m[oó]vil|cell?(?:ular\w?)?|fax"
    r"|call\w*|dial|ring|text|sms|whatsapp|contact\w*|reach|my number|handy\w*|\w*ruf\w*|ll[aá]m\w*|r?appel\w*|tlf"
    r"|chiam\w*|lig(?:ue|ar)|тел\w*|\w*звон\w*)\b|电话|電話|手机|手機|携帯|전화|연락처|هاتف)"
    r"[^\d\n]*\s*$",
    re.IGNORECASE,
)
_CARD_KEYWORD = re.compile(
    r"(?:(?<!\[)\b(?:\w*card|visa|amex|cc|\w*karte\w*|carte|tarjeta|cart[aã]o?|карт\w*)\b|卡|カード|카드)\D*$",
    re.IGNORECASE,
)
_REFERENCE_KEYWORD = re.compile(
    r"(?:\b(?:orders?|invoice|ticket|case|ref|reference|tracking|booking|confirmation|transaction|receipt|serial|item"
    r"|sku|isbn|id|po|version|build|error|bestell\w*|auftrag\w*|rechnung\w*|commande|facture|pedido|factura|ordine"
    r"|заказ\w*)\b|订单号?|注文番号|주문번호)(?:[\s:#.=-]|number|num|no|nr|n°|code|is|was){0,8}$",
    re.IGNORECASE,
)


def mask_identifiers(text: str) -> str:
    """Replace each e-mail address, IBAN, card number and phone number in `text` with its entry of `PLACEHOLDERS`."""
    ascii_text = text if text.isascii() else text.translate(_ASCII_TABLE)
    detectors = _NUMBER_DETECTORS if _SEVEN_DIGITS.search(ascii_text) else []
    if _EMAIL_MARKER.search(ascii_text):
        detectors = [("[email]", _EMAIL, bool), *detectors]
    for placeholder, pattern, is_identifier in detectors:
        spans = [match.span() for match in pattern.finditer(ascii_text) if is_identifier(match)]
        text, ascii_text = _replace_spans(text, spans, placeholder), _replace_spans(ascii_text, spans, placeholder)
    return text


def contains_identifier(text: str) -> bool:
    """Return whether `mask_identifiers` would change `text`."""
    return mask_identifiers(text) != text


def _replace_spans(text: str, spans: list[tuple[int, int]], placeholder: str) -> str:
    starts, ends = [0, *(end for _, end in spans)], [*(start for start, _ in spans), len(text)]
    return placeholder.join(text[start:end] for start, end in zip(starts, ends, strict=True))


def _follows_keyword(match: re.Match[str], keyword: re.Pattern[str]) -> bool:
    return bool(keyword.search(match.string, max(0, match.start() - CONTEXT_LENGTH), match.start()))


def _is_iban(match: re.Match[str]) -> bool:
    """Test the ISO 13616 checksum."""
    iban = match[0].replace(" ", "")
    return iban.isascii() and int("".join(str(int(character, 36)) for character in iban[4:] + iban[:4])) % 97 == 1


def _is_card_number(match: re.Match[str]) -> bool:
    """Test the Luhn checksum. A number that is grouped or follows a keyword is accepted even if it is mistyped."""
    digits = [int(character) for character in reversed(match[0]) if character.isdigit()]
    if (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0:
        return True
    is_likely = bool(match["separator"]) or _follows_keyword(match, _CARD_KEYWORD)
    return is_likely and not _follows_keyword(match, _REFERENCE_KEYWORD)


def _is_formatted_phone_number(match: re.Match[str]) -> bool:
    """Accept a number in a common phone format, unless a keyword such as "order" or a number sign precedes it."""
    follows_number_sign = match.string.endswith("#", 0, match.start()) and match[0].isdigit()
    is_reference = follows_number_sign or _follows_keyword(match, _REFERENCE_KEYWORD)
    return not match["other"] and (match[0].startswith(("+", "(")) or not is_reference)


def _is_labeled_phone_number(match: re.Match[str]) -> bool:
    """Accept a number in any format if a keyword such as "call" precedes it."""
    return (
        not match["other"]
        and _follows_keyword(match, _PHONE_KEYWORD)
        and not _follows_keyword(match, _REFERENCE_KEYWORD)
    )


_NUMBER_DETECTORS: list[tuple[str, re.Pattern[str], Callable[[re.Match[str]], bool]]] = [
    ("[iban]", _IBAN, _is_iban),
    ("[card]", _CARD, _is_card_number),
    ("[phone]", _FORMATTED_PHONE, _is_formatted_phone_number),
    ("[phone]", _ANY_PHONE, _is_labeled_phone_number),
]
