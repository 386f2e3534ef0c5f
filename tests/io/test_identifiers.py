"""Masking of e-mail addresses, phone numbers, card numbers and IBANs. All of them are invented."""

import pytest

from topicvae.io.identifiers import contains_identifier, mask_identifiers

IDENTIFIERS = {
    "[email]": "a@example.com|Jo.O'Neil+shop@mail.example.co.uk|jörg@bücher.example|jo [at] example [dot] com",
    "[iban]": "DE89 3704 0044 0532 0130 00|GB82WEST12345698765432|NL91 ABNA 0417 1643 00|BE68 5390 0754 7034",
    "[card]": "4000000000000002|4111 1111 1111 1111|5555-5555-5555-4444|3782 822463 10005|4111 1111 1111 1112",
    "[phone]": "5550100123|(555) 010-0123|555.010.0123|1-800-555-0199|+1 555 010 0123|+44 (0)20 7946 0958|07700 900123"
    "|0044 20 7946 0958|030/12345678|01 99 00 12 34|01.99.00.12.34|612 34 56 78|612 345 678|(11) 91234-5678"
    "|8 (912) 345-67-89|98765 43210|13800138000|138 0013 8000|090-1234-5678|０９０－１２３４－５６７８|+919876543210"
    "|(+34) 612345678|٠٥٠١٢٣٤٥٦٧|555\u2011010\u20110123",
}
OTHER_VALUES = (
    "2024-01-15|01.02.2024|01/02/2024 10:30|01-02-24 10:30|2024-01-15T10:30:00+01:00|1999-2004|2019 2020 2021 2022"
    "|$1,299.99|1 299 000 €|2500000000 USD|0.123456789012|+40.712776|10.0.19045.3803|v2.14.1|192.168.100.200"
    "|numpy@2.6.0|icon@2x.png|@handle|order 5550100123|order number: 0123456789|#5550100123|112-1234567-1234567"
    "|INV-2024001234|ISBN 978-3-16-148410-0|02134-1234|1700000000"
)


@pytest.mark.parametrize("template", ["{}", "Use {}, or else {}.", "({}) then", "请用{}谢谢"])
def test_identifiers_are_masked(template):
    for placeholder, values in IDENTIFIERS.items():
        for value in values.split("|"):
            assert mask_identifiers(template.replace("{}", value)) == template.replace("{}", placeholder)
            assert contains_identifier(value)


@pytest.mark.parametrize("template", ["{}", "It was {} then.", "I called about {}."])
def test_other_numbers_are_kept(template):
    values = OTHER_VALUES.split("|")
    if "called" in template:
        values = values[:20]
    assert [value for value in values if contains_identifier(template.format(value))] == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Call me on 555-0123 or 12345 times", "Call me on [phone] or 12345 times"),
        ("Tel.: 91234567", "Tel.: [phone]"),
        ("Parcel 91234567", "Parcel 91234567"),
        ("555-010-0123 555-010-0124,5550100125/5550100126", "[phone] [phone],[phone]/[phone]"),
        ("In 2020 555-010-0123x12 worked", "In 2020 [phone]x12 worked"),
        ("4111 1111 1111 1111 12/27", "[card] 12/27"),
        ("my card 4000000000000003", "my card [card]"),
        ("parcel 4000000000000003", "parcel 4000000000000003"),
        ("BE68 5390 0754 7034 from me", "[iban] from me"),
    ],
)
def test_context_decides_ambiguous_numbers(text, expected):
    assert mask_identifiers(text) == expected
