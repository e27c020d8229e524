import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from reflectgym.rewards.grading.numbers import same_number, stated_number

WRONG_FOR_8 = r"""-\$8; $-8; −8; - 8; --8; -$-8; negative 8; minus 8; (8); $8M; $8m; 8k; 8 K; 8B; 8bn; 8 mil
8 grand; 8 lakh; 8 dozen; 8 dozens; 8 hundred; 8 millions; 8万; 8½; 8 1/2; 8\frac{1}{3}; 8 and a half
8 and change; 8 point something; 8 tenths; 8 thirds; 8 hundredths; 8‰; \sqrt{8}; √8; sqrt(8); \log 8
the square root of 8; half of 8; twice 8; 8²; 8^2; 8^x; 8**2; 8 squared; 8!; 8\pi; 8π; 8 pi; 8x; 8i
8a; 8e; eight of them; eight-fold
8/x; 8/0; \frac{8}{x}; \frac{x}{8}; \pm 8; ±8; +-8; 8±1; more than 8; less than 8; at least 8; up to 8
over 8; under 8; nearly 8; >8; ≤ 8; x >= 8; x != 8; x \neq 8; \geq 8; 8+; 8 or more; 8 or so; 8 and up; 8-ish
8?; 8...
not 8; It isn't 8; It is not 8; 8 is wrong; anything but 8; It exceeds 8; Lower bound: 8; maybe 8
8 below zero
7 or 8; 7, 8; 7-8; 8 to nine; 7 = 8; 8 = 7; 3*3 = 8; 2x = 8; x + 1 = 8; -x = 8; x = 7 or x = 8; B8
No.8; .8
0,8; 8:30; [8, 9]; \boxed{7} \boxed{8}; **7** or **8**; eighty; eighteen; eight eight; eight hundred; 4*2"""
RIGHT_FOR_8 = r"""8; 8.; 8.00; +8; 08; ８; $8; \$8; 8$; $8$; $\$8$; US$8; USD 8; 8 USD; Rs.8; Rs. 8; €8; 8 €
8°; 8^\circ; 8 °C; 8 m^2; 8 m²; 8 cm^{3}; 8 sq ft; 8 km/h; $8/hour; $8 a day; 8 p.m.
8th; 8 boxes of tea; 8 more pears; 8 T-shirts; **8**; **8** pears; `8`; "8"; \boxed{8}; $$\boxed{8}$$; \(8\)
\boxed{8 \text{ kg}}; \boxed{8}\text{ kg}; \boxed{\textbf{8}}; The answer is 8.; **Answer:** 8
Total: 8
The final answer is $\boxed{8}$.; She sold 8 pies in June and July.; It costs exactly $8.; x = 8; 4*2 = 8
4 \times 2 = 8; 4 x $2 = $8; 2^3 = 8; total = 16/2 = 8 pears; (1,000 - 992) = 8; 0.1*80 = 8; 16/2
\frac{16}{2}; \boxed{\dfrac{16}{2}}; 0.8e1; 8 \times 10^{0}; eight; Eight pears"""


def listed(text):
    return text.replace("\n", "; ").split("; ")


def test_what_changes_bounds_or_hedges_a_number_is_never_paid():
    assert [answer for answer in listed(WRONG_FOR_8) if same_number(answer, "8")] == []


def test_markup_units_and_working_leave_a_number_right():
    assert [answer for answer in listed(RIGHT_FOR_8) if not same_number(answer, "8")] == []


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("7300", [r"\boxed{7{,}300}", r"7\,300", "7\u202f300", r"7,\!300", "7'300"], ["7.300", "7\n300"]),
        (
            "7300",
            ["seven thousand three hundred", "7.3 thousand"],
            [r"\boxed{7} \boxed{300}", "7**300", "7~300", "7$300$"],
        ),
        ("0.625", ["5/8", r"\frac{5}{8}", r"\frac58", "⅝", ".625", "6.25e-1"], ["0.63", "0,625", "8/5"]),
        ("5/8", ["0.625", "10/16"], ["5", "58"]),
        ("1/3", [r"\tfrac{1}{3}"], ["0.33", "0.3333333333333333"]),
        ("-2.5", ["-2½", r"-2\frac{1}{2}", r"-\frac{5}{2}", "negative 2.5", "$-2.50"], ["2.5", "-1 3/2"]),
        ("300000", ["3,00,000", "3e5", "3×10⁵", "300 thousand"], ["3 million"]),
        ("36", ["3 dozen", "thirty-six"], ["36 dozen", "three six"]),
        ("4 kg", ["4", "4 kilograms"], ["4 g", "4 lbs", "$4"]),
        ("$4", ["4", "4 dollars"], ["4 cents", "€4", "4%"]),
        ("4 m²", ["4 square metres", "4 m^2"], ["4 m", "4 m^3"]),
    ],
)
def test_values_and_units_are_compared_exactly(gold, right, wrong):
    assert stated_number(gold) is not None
    assert [answer for answer in [*right, *wrong] if same_number(answer, gold)] == right


DOLLARS = "Ann's best friend is too low on cash. 2 pairs of smaller 3 m ropes are 20% off. How many dollars?"
WRONG_FOR_5 = r"""5 cents; 5¢; 5%; 5 percent; 5 m; 5 pairs; 5 less; 5 at best; 5 is too low; 5 is low
I doubt it is 5; Smaller: 5; 5 decades; 5 quarters; 5 square cents; 5 times the cash; 5 zillion; 5 myriads
5 allegedly; Floor: 5; Ceiling = 5; I deny that x = 5; 5 ropes too few; 5 off
-\$5; negative 5; $5M; 5k; 5 dozen; 5½; \sqrt{5}; \pm 5; more than 5"""


@pytest.mark.parametrize("question", ["", "How many dollars?", DOLLARS])
def test_only_known_words_may_stand_around_a_number(question):
    assert [answer for answer in listed(WRONG_FOR_5) if same_number(answer, "5", question)] == []
    right = {
        "18": ["#### 18", "18 eggs left over", "18 N", "US$18", "9*2 = 18", "She has 18 dollars."],
        "6400": [r"\boxed{6{,}400}", r"6\,400"],
        "72": ["72 clips", "Total: 72"],
        "500": ["Rs.500"],
        "48": ["48 m^2"],
    }
    assert [a for gold in right for a in right[gold] if not same_number(a, gold, question)] == []


@pytest.mark.parametrize(
    ("question", "gold", "right", "wrong"),
    [
        ("She has $2. How many cents is the fee?", "8", ["8", "8 cents", "8¢"], ["$8", "8 dimes"]),
        ("Gum is 50 cents and tea is $1. How much is it?", "8", ["$8"], ["8 cents"]),
        ("Gum is 2 cents. How much do four cost?", "8", ["8 cents"], ["$8"]),
        ("What percentage is left?", "8", ["8%", r"8\%", "8 per cent"], ["8 pairs"]),
        ("What is left after 20 percent is spent?", "8", ["8"], ["8%"]),
        ("How long is it, in metres?", "8", ["8m", "8 meters"], ["8 km", "8 mm"]),
        ("He runs 4 m twice. How far is that?", "8", ["8 m"], ["8 feet"]),
        ("A fence of 4 m is $2 a metre. What is the bill?", "8", ["$8"], ["8 m"]),
        ("It takes 2 hours. How many minutes are left?", "8", ["8 min"], ["8 hours"]),
        ("How many pairs of socks?", "8", ["8 pairs of socks"], ["8 dozen"]),
        ("How many socks come in pairs?", "8", ["8 socks"], ["8 pairs"]),
        ("How many dozen eggs?", "8", ["8", "8 dozen", "8 dozens"], ["96"]),
        ("How many dozen eggs?", "96", ["96 dozen eggs"], ["8 dozen"]),
        ("How many fewer llamas has Zoe?", "8", ["Zoe has 8 fewer llamas."], ["8 alpacas", "Bob has 8"]),
        ("What does it cost?", "8", ["It costs 8"], ["Rarely costs 8"]),
        ("How long?", "5 weeks", ["5", "5 wks"], ["5 centuries", "5 fortnights", "5 aeons"]),
        ("What is left?", "5 cents", ["5¢"], ["$5"]),
        ("What is left?", "5 widgets", ["5 widgets", "5"], ["5 gadgets"]),
    ],
)
def test_the_question_and_the_gold_say_which_units_and_nouns_fit(question, gold, right, wrong):
    assert [answer for answer in [*right, *wrong] if same_number(answer, gold, question)] == right


def spell(value, generator):
    """One of the ways to write a value that has at most three decimal places."""
    size = abs(value)
    whole, thousandths = divmod(int(size * 1000), 1000)
    places = f".{thousandths:03}".rstrip("0").rstrip(".")
    factor = generator.randint(1, 9)
    digits = generator.choice(
        [
            f"{whole}{places}",
            f"{whole}.{thousandths:03}0",
            f"{whole:,}".replace(",", generator.choice([",", "{,}", r"\,", " "])) + places,
            f"{int(size * 1000)}e-3",
            f"{size.numerator * factor}/{size.denominator * factor}",
            rf"\frac{{{size.numerator}}}{{{size.denominator}}}",
            f"{whole} {thousandths}/1000",
        ]
    )
    sign = generator.choice(["-", "−", "negative "]) if value < 0 else ""
    return sign + (digits if "frac" in digits else generator.choice(["", "", r"\$", "€", "US$"]) + digits)


FRAMES = [
    "#",
    "#.",
    "**#**",
    r"\boxed{#}",
    r"\(#\)",
    "The answer is #.",
    "y = #",
    "# pears",
    "Tom has # left.",
]
CHANGES = [
    *(f"{words} #" for words in ("more than", "at most", "not", "half of", r"\pm", "<", "3 or", "ten times")),
    *(f"# {words}" for words in ("million", "dozen", "or less", "squared", "+ 1", "and a third", r"\pi")),
    *("#k", "#M", "#!", "#^2", "#³", r"\sqrt{#}", "1 + #", "#, 3", "2y = #", r"\frac{#}{7}", "e^{#}"),
]


@pytest.mark.parametrize("seed", range(3))
def test_every_spelling_of_the_gold_is_paid_and_none_of_another_value(seed):
    generator = random.Random(seed)
    for _ in range(400):
        size = generator.randint(1, 10 ** generator.randint(1, 8))
        value = Fraction(generator.choice([size, -size]), generator.choice([1, 1, 2, 8, 100]))
        gold, frame = str(value), generator.choice(FRAMES)
        right = spell(value, generator)
        assert same_number(frame.replace("#", right), gold), (frame, right)
        others = [-value, value * 10, value * 1000, value + 1, value + Fraction(1, 1000)]
        wrong = [spell(other, generator) for other in others]
        wrong += [change.replace("#", right) for change in generator.sample(CHANGES, 5)]
        assert [text for text in wrong if same_number(frame.replace("#", text), gold)] == [], (frame, gold)


def test_scrambled_text_is_scored_in_any_thread_without_an_error():
    generator = random.Random(0)
    pieces = [*"0179 .,-+*/^=$(){}½²ex", r"\frac", r"\boxed{", "one", " hundred", " and ", "**", "ı"]
    answers = ["".join(generator.choices(pieces, k=generator.randint(0, 9))) for _ in range(4000)]
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda answer: same_number(answer, "5/13"), answers)) == {0.0}


HOSTILE = r"""
from reflectgym.rewards.grading.text import chosen_letter
from reflectgym.rewards.grading.numbers import same_number
from reflectgym.rewards.grading.text import same_phrase
from reflectgym.rewards.grading.text import same_text

answers = ["9^9^9^9^9 = 8", "9**9**9**9 = 8", "((((9^99)^99)^99)^99)^99 = 8", "1e9999999", "1e9999999 = 8"]
for count in (30, 90, 190, 100_000):
    answers += ["(" * count + "7" + ")" * count + "=8", "\\boxed{" * count + "7" + "}" * count]
    for piece in ("9", "1,", ",111", "1 ", " ", "\n", "$", "*", "-", "a-", " (a", "one ", "only ", "1+", "{"):
        answers += [piece * count + "!", "7" + piece * count + "!=8", piece * count + "x 7"]
for answer in answers:
    assert not (same_number(answer, "8") or same_text(answer, "8") or same_phrase(answer, "8")), answer[:40]
    assert chosen_letter(answer, ["Leeds", "York"]) is None, answer[:40]
"""


def test_hostile_answers_are_scored_and_never_hang():
    # A process can be ended in the middle of a power or of a regular expression, and a thread can't.
    subprocess.run([sys.executable, "-c", HOSTILE], check=True, timeout=120)
