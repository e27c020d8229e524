"""Other words for those in the names of ToolWorld's tools, so that a question need not quote a name."""

import random

# "word synonym". No synonym stands for two words, or shares a stem with a word of any tool.
_NOUNS = """
mentor adviser, birthplace cradle, mayor burgomaster, employer workplace, founder creator,
base headquarters, ferry shuttle, captain skipper, port dock, owner proprietor, flagship showpiece,
bank lender, yacht sailboat, twin counterpart, parent controller, escort guard, doctor physician,
home residence, judge magistrate, insurer underwriter, lawyer attorney, market outlet, tug towboat,
pilot helmsman, destination endpoint, builder constructor, tanker oiler, bakery patisserie, boat dinghy,
neighbour borderer, supplier vendor, tender auxiliary,
tutor teacher, refuge sanctuary, sheriff constable, sponsor patron, director manager, outpost branch,
barge scow, cook chef, harbour anchorage, operator charterer, freighter collier, brewery beermaker,
canoe kayak, ally confederate, auditor inspector, sister sibling, coach trainer, retreat hideaway,
poet bard, publisher printer, clerk secretary, depot warehouse, dredger excavator, engineer mechanic,
origin source, broker agent, trawler seiner, mill factory, raft pontoon, suburb outskirts,
rival competitor, replica copy"""
_QUALIFIERS = """
first 1st, second 2nd, third 3rd, fourth 4th, fifth 5th, last hindmost, next following, former onetime,
future prospective, current present, early premature, late tardy, old aged, new fresh, daily everyday,
weekly sevenday, monthly lunar, yearly twelvemonth, spring vernal, summer midyear, autumn fall,
winter hibernal, morning dawn, evening dusk, weekend saturday, holiday vacation, interim acting,
lifelong perpetual, recent latest, original primordial, previous prior, seasonal periodic,
annual anniversary, ancient antique, modern contemporary, temporary transient, permanent enduring,
initial opening, final closing, eventual ultimate,
legal lawful, official authorised, private confidential, public communal, secret covert, local nearby,
foreign overseas, royal regal, chief head, deputy assistant, senior elder, junior younger, main primary,
minor lesser, northern boreal, southern austral, eastern oriental, western occidental, central middle,
coastal seaside, rural rustic, urban metropolitan, honorary ceremonial, elected voted, appointed designated,
listed registered, licensed certified, preferred favourite, reserve spare, regional provincial,
national countrywide, civil lay, naval maritime, academic scholarly, medical clinical, financial monetary,
technical specialist, cultural artistic, formal proper, nominal titular"""
SYNONYMS = dict(pair.split() for pair in f"{_NOUNS},{_QUALIFIERS}".split(","))
QUALIFIER_SHARE = 0.5  # the others stay, since a real request shares some words with its tool


def paraphrase(phrase: str, generator: random.Random) -> str:
    """A relation in other words: always its noun, and each of its qualifiers by chance."""
    *qualifiers, noun = phrase.split()
    words = [SYNONYMS[word] if generator.random() < QUALIFIER_SHARE else word for word in qualifiers]
    return " ".join([*words, SYNONYMS[noun]])
