import re

import pytest

from reflectgym import ToolError
from reflectgym.io.files import read_records
from reflectgym.tools.library.calculator import calculator


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("48 + 48/2", "72"),
        (".5", "0.5"),
        ("0.1 + 0.2 - 0.3", "0"),
        ("1/3*3", "1"),
        ("2/3", "0.666666666666667"),
        ("1/100000", "0.00001"),
        ("2^3*2", "16"),
        ("2**64", "18446744073709551616"),
        ("-7 // 2 + 7 % 4", "-1"),
        ("sqrt(2)**2 × 50", "100"),
        ("round(2.5) + round(1.005, 2)", "4.01"),
        ("round((1 + 0.05/365)**3650, 4)", "1.6487"),
    ],
)
def test_results_are_plain(expression, result):
    assert calculator(expression) == result


@pytest.mark.parametrize(
    "expression",
    [
        *("9**9**9", "1e999999999", "round(1, 9**9)", "1/0", "sqrt(-1)", "(-8)**0.5", "max()", "", "1,000"),
        *(
            "'a' * 9",
            "True + 1",
            "(1).real",
            "open('x')",
            "1 << 99",
            "1+" * 600 + "1",
            "-" * 999 + "x",
            "1\0",
        ),
    ],
)
def test_anything_else_is_a_tool_error(expression):
    with pytest.raises(ToolError):
        calculator(expression)


def test_every_inline_expression_of_gsm8k(real_data):
    answers = [row["answer"] for path in real_data.glob("gsm8k/*.gz") for row in read_records(path)]
    pairs = {pair for answer in answers for pair in re.findall(r"<<([^=>]*)=([^>]*)>>", answer)}
    assert len(pairs) > 10_000
    for expression, result in pairs:
        top, _, bottom = result.replace(",", "").partition("/")
        assert float(calculator(expression)) == pytest.approx(float(top) / float(bottom or 1)), expression
