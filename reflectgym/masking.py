"""Keeping secrets out of everything that is saved, logged or shown to a model."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from itertools import count
from typing import Any

from reflectgym.errors import InputError

HIDDEN = "<hidden>"
SHORTEST_SECRET = 8  # masking a shorter value wherever it stands would garble ordinary text
SPELT_OUT = "REFLECTGYM_SECRET_"  # how the variable starts that stands for a secret which a setting spelt out

_WORD = r"(?:api[-_]?key|key|token|secret|passw(?:or)?d|pwd|credentials?|auth(?:orization)?)"
_SECRET_NAME = re.compile(r"(?:^|_)(?:API_?KEY|KEY|TOKEN|SECRET|PASSW(?:OR)?D|PASS|PAT|CREDENTIALS?)(?:_|$)")
_SECRET_SETTING = re.compile(r"(?:^|_)(?:api_?key|access_key|secret|secret_key|passw(?:or)?d|authorization)$")
_PERHAPS_SECRET_SETTING = re.compile(r"(?:^|_)(?:key|token)$")  # such as hf_token, but also stop_token
# A placeholder such as "password", or the path of a file of keys, may well stand in honest text.
_PLACEHOLDER = re.compile(r"[a-z]{0,9}|/.*")
# A variable such as SORT_KEY or STOP_TOKEN holds a word or a name, and no secret.
_SURE_NAME = re.compile(r"API|SECRET|ACCESS|AUTH|PASSW|CREDENTIAL")
_NAME = re.compile(r"[A-Za-z]{0,15}|[a-z]+(?:_[a-z]+)+|<.*>")
_KEY_LIKE = r"(?=[\w.+/=-]{0,99}\d)(?=[\w.+/=-]{0,99}[a-z])"  # letters and digits
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$([A-Z_][A-Z0-9_]*)")
_VALUE = r"""(?P<secret>(?![$<-])[^\s&"'<>,;)\]}]+)"""
_IN_ADDRESS = r"://[^\s/:@]{0,100}:(?P<secret>(?![$<])[^\s/@]{1,200})@"
_KNOWN_FORM = r"\b(?P<secret>(?-i:sk-|hf_|ghp_|github_pat_|xox[abp]-|AIza|tvly-)(?=[\w-]{0,99}\d)[\w-]{16,})"
_BEARER = rf"\b(?:bearer|authorization[\"']?: *[\"']?(?:basic|token)) +(?=\S{{8}})(?![a-z]+\b(?!\S)){_VALUE}"
# These places hold a secret whatever its value: flags, headers, queries and addresses.
_PLACES = [
    re.compile(place, re.IGNORECASE)
    for place in (
        rf"(?<![\w-])--?(?:\w{{1,30}}[-_]){{0,4}}{_WORD}[= ]+[\"']?(?!(?:bearer|basic) ){_VALUE}",
        _BEARER,
        rf"[?&](?:\w{{1,30}}[-_]){{0,4}}(?:{_WORD}|appid|sig(?:nature)?)={_VALUE}",
        r"(?:api[-_ ]?key|access[-_ ]?(?:key|token)|_key|_token|secret|password)(?: provided)?"
        rf"[\"']? ?[=:] *[\"']?(?=\S{{8}})(?:{_KEY_LIKE}|(?=\w{{20}})){_VALUE}",
        _IN_ADDRESS,
        _KNOWN_FORM,
    )
]
_PLACES_IN_SETTINGS = [*_PLACES, re.compile(rf"[-_]{_WORD}[=:] ?[\"']?{_VALUE}", re.IGNORECASE)]
_ASSIGNED = (
    rf"(?:\b|_){_WORD}[\"']?(?: ?: ?str)? ?[=:] *[\"'](?:{_KEY_LIKE}|(?=\w{{20}}))"
    r"(?P<secret>[^\s\"'{}]{8,})[\"']"
)
_PLACES_IN_CODE = [
    re.compile(place, re.IGNORECASE)
    for place in (_ASSIGNED, rf"\bbearer +{_KEY_LIKE}{_VALUE}", _IN_ADDRESS, _KNOWN_FORM)
]
_IN_A_SENTENCE = re.compile(rf"\b(?:key|token) +[\"']?{_KEY_LIKE}(?=[\w-]{{12}}){_VALUE}", re.IGNORECASE)

_known: dict[str, str] = {}  # each secret that a setting held or named, and its variable
_spelt_out: dict[str, str] = {}  # the other way round, for variables that are not in the environment


def secret_from(variable: str) -> str:
    """The value of an environment variable. From now on it is masked."""
    if not (value := _spelt_out.get(variable) or os.environ.get(variable)):
        hint = " It stands for a secret that the run was given, which is never saved."
        raise InputError(
            f"The environment variable {variable} is not set.{hint * variable.startswith(SPELT_OUT)} "
            "Set it, and try again."
        )
    _known[value] = variable
    return value


def expand(text: str) -> str:
    """Put values in the place of `$NAME` and `${NAME}`. Only the names are ever saved."""
    return _VARIABLE.sub(lambda found: secret_from(found[1] or found[2]), text)


def mask(text: str) -> str:
    """Hide the secrets whose values are known. Other text stays as it is, so this is safe for data."""
    return _masked(text, _known | _in_environment())


def mask_message(text: str, for_policy: bool = False) -> str:
    """Also hide whatever stands where a secret would. This is for errors and logs, and not for data.

    A message that a tool wrote `for_policy` may well speak of a row's key, so that much stays.
    """
    _secret_names.cache_clear()
    return _replaced(mask(text), _PLACES + [_IN_A_SENTENCE] * (not for_policy), lambda _: HIDDEN)


def mask_code(source: str) -> str:
    """Hide known secrets, and the literals that a program gives as its keys."""
    return _replaced(mask(source), _PLACES_IN_CODE, lambda _: HIDDEN)


def mask_settings(settings: Any, key: str = "") -> Any:
    """Settings as they are saved, with a variable in the place of each secret that they spell out.

    Those secrets are masked everywhere from now on, and `unmask_settings` puts them back.
    """
    _secret_names.cache_clear()
    if isinstance(settings, Mapping):
        return {name: mask_settings(value, str(name)) for name, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [mask_settings(value, key) for value in settings]
    if not isinstance(settings, str) or not settings:
        return settings
    key = key.rpartition(".")[2].lower().replace("-", "_")
    perhaps = _PERHAPS_SECRET_SETTING.search(key) and re.match(
        f"{_KEY_LIKE}.{{12}}|\\w{{20}}", settings, re.I
    )
    if (_SECRET_SETTING.search(key) or perhaps) and not settings.startswith(("$", "<")):
        return _variable_for(key, count(1), settings)
    # Only a command or an address can hold one, and a path must stay as it is.
    if "mcp:" in settings:
        settings = _masked(settings, _in_environment())
    elif "://" not in settings:
        return settings
    rest = _replaced(settings, _PLACES_IN_SETTINGS, lambda _: HIDDEN)
    return _replaced(settings, _PLACES_IN_SETTINGS, partial(_variable_for, rest, count(1)))


def unmask_settings(settings: Any) -> Any:
    """Undo `mask_settings`, from the environment."""
    if isinstance(settings, Mapping):
        return {name: unmask_settings(value) for name, value in settings.items()}
    if isinstance(settings, list):
        return [unmask_settings(value) for value in settings]
    if not isinstance(settings, str):
        return settings
    return re.sub(rf"\$\{{({SPELT_OUT}\w+)\}}", lambda found: secret_from(found[1]), settings)


def _variable_for(setting: str, numbers: "count[int]", secret: str) -> str:
    """The name comes from the rest of the setting, so it tells nothing of the secret."""
    variable = f"{SPELT_OUT}{hashlib.sha256(setting.encode()).hexdigest()[:4].upper()}{next(numbers)}"
    _spelt_out[variable], _known[secret] = secret, variable
    return f"${{{variable}}}"


def _masked(text: str, secrets: Mapping[str, str]) -> str:
    for value in sorted(secrets, key=len, reverse=True):
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, f"${{{secrets[value]}}}")
    return text


def _in_environment() -> dict[str, str]:
    named = {os.environ.get(name, ""): name for name in _secret_names(len(os.environ))}
    return {
        value: name
        for value, name in named.items()
        if not _PLACEHOLDER.fullmatch(value)
        and (_SURE_NAME.search(name.upper()) or not _NAME.fullmatch(value))
    }


@lru_cache(maxsize=1)
def _secret_names(variables: int) -> list[str]:
    """Every tool call needs these, so they are found again only for a message, a run or a new variable."""
    return [name for name in os.environ if _SECRET_NAME.search(name.upper())]


def _replaced(text: str, places: list[re.Pattern[str]], stand_in: Callable[[str], str]) -> str:
    def without_secret(found: re.Match[str]) -> str:
        start, end = (place - found.start() for place in found.span("secret"))
        return found[0][:start] + stand_in(found["secret"]) + found[0][end:]

    for place in places:
        text = place.sub(without_secret, text)
    return text
