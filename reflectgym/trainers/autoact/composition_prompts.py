"""The prompts for the parts of a two-page question. The examples are of our own writing."""

from typing import NamedTuple


class Prompt(NamedTuple):
    """An instruction, and requests with their replies."""

    instruction: str
    shots: tuple[tuple[str, str], ...]


# Each is a page's title, a sentence, a question and its answer.
_FACTS = (
    (
        "Robert Louis Stevenson",
        "He was a Scottish writer, born in Edinburgh in 1850.",
        "In which city was Robert Louis Stevenson born?",
        "Edinburgh",
    ),
    (
        "Dire Straits",
        "Dire Straits were a British rock band, formed in 1977 by Mark Knopfler.",
        "Who formed Dire Straits?",
        "Mark Knopfler",
    ),
    (
        "Uppsala",
        "The city lies on the river Fyris, and had 177,074 inhabitants in 2019.",
        "What was the population of Uppsala in 2019?",
        "177,074",
    ),
    (
        "Vertigo",
        "Vertigo is a thriller of 1958, based on the novel The Living and the Dead.",
        "Vertigo is based on which novel?",
        "The Living and the Dead",
    ),
    (
        "Ingmar Bergman",
        "Ingmar Bergman (14 July 1918 – 30 July 2007) was a Swedish director.",
        "What nationality was Ingmar Bergman?",
        "Swedish",
    ),
)

QUESTION = Prompt(
    "Write a question that names the subject and has the given answer.",
    tuple(
        (f"[{title}] {text}\nSubject: {title}\nAnswer: {answer}", asked)
        for title, text, asked, answer in _FACTS
    ),
)

READING = Prompt(
    "Answer the question with a few words from the text.",
    tuple((f"[{title}] {text}\nQuestion: {asked}", answer) for title, text, asked, answer in _FACTS),
)

LINK = Prompt(
    "Say what the name is to the page's subject, in a phrase that starts with the.",
    (
        (
            "[Kidnapped (novel)] Kidnapped is an adventure novel of 1886 by Robert Louis Stevenson.\n"
            "What is Robert Louis Stevenson to Kidnapped?",
            "Robert Louis Stevenson is the author of the novel Kidnapped.",
        ),
        (
            "[Sultans of Swing] Sultans of Swing is a song that Dire Straits recorded in 1978.\n"
            "What is Dire Straits to Sultans of Swing?",
            "Dire Straits is the band that recorded Sultans of Swing.",
        ),
        (
            "[Ingmar Bergman] Ingmar Bergman was a Swedish director. He was born in Uppsala.\n"
            "What is Uppsala to Ingmar Bergman?",
            "Uppsala is the city where Ingmar Bergman was born.",
        ),
        (
            "[Kim Novak] Kim Novak is an American actress, who starred in Picnic (1955) and Vertigo (1958).\n"
            "What is Vertigo to Kim Novak?",
            "Vertigo is the 1958 film in which Kim Novak starred.",
        ),
    ),
)

CARD = Prompt(
    "Fill in the card from the page. Write none for what it doesn't say.",
    (
        (
            "[Robert Louis Stevenson] Robert Louis Stevenson (13 November 1850 – 3 December 1894) "
            "was a Scottish novelist and poet.",
            "Kind: novelist\nPlural: novelists\nOrigin: Scottish\nBegan: born in 1850",
        ),
        (
            "[Dire Straits] Dire Straits were a British rock band, formed in 1977 by Mark Knopfler.",
            "Kind: rock band\nPlural: rock bands\nOrigin: British\nBegan: formed in 1977",
        ),
        (
            "[Uppsala] Uppsala is a city on the river Fyris.",
            "Kind: city\nPlural: cities\nOrigin: none\nBegan: none",
        ),
        (
            "[Kim Novak] Kim Novak (born February 13, 1933) is an American actress.",
            "Kind: actress\nPlural: actresses\nOrigin: American\nBegan: born in 1933",
        ),
        (
            "[Vertigo (film)] Vertigo is a 1958 American thriller film by Alfred Hitchcock.",
            "Kind: thriller film\nPlural: thriller films\nOrigin: American\nBegan: released in 1958",
        ),
    ),
)
