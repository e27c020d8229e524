import pytest

from reflectgym import InputError
from reflectgym.masking import expand, mask, mask_code, mask_message, mask_settings, unmask_settings


@pytest.mark.parametrize(
    "form",
    [
        "mcp:server --api-key {}",
        "mcp:server --token={} --verbose",
        "mcp:server --github-access-token '{}'",
        "mcp:env SERVICE_API_KEY={} server",
        "mcp:remote --header 'Authorization: Bearer {}'",
        "mcp:http://127.0.0.1/mcp?a=1&api_key={}&b=2",
        "mcp:http://me:{}@127.0.0.1/mcp",
    ],
)
def test_a_spelt_out_secret_is_saved_as_a_variable(form):
    secret = f"Xy7{len(form)}private"
    assert secret not in mask_message(form.format(secret))
    saved = mask_settings({"env": {"tools": [form.format(secret)]}})
    assert secret not in str(saved) and mask_settings(saved) == saved
    assert unmask_settings(saved) == {"env": {"tools": [form.format(secret)]}}
    assert secret not in mask(f"The server refused {secret}.")


@pytest.mark.parametrize(
    "text", ["mcp:server --max-tokens 50 --port 80", "/data/sk-models/key=1", "http://localhost:8000/v1"]
)
def test_a_setting_with_no_secret_stays_as_it_is(text):
    assert mask_settings({"model": text, "max_tokens": 3}) == {"model": text, "max_tokens": 3}


def test_data_is_masked_only_for_secrets_that_are_known(monkeypatch):
    mask_settings({})  # as at the start of a run
    monkeypatch.setenv("SHOP_TOKEN", "abc123def456")
    monkeypatch.setenv("DB_PASSWORD", "password")
    assert mask("The password: swordfish, abc123def456") == "The password: swordfish, ${SHOP_TOKEN}"


def test_a_variable_that_is_not_set_is_named():
    with pytest.raises(InputError, match="NO_SUCH_THING"):
        expand("server --key ${NO_SUCH_THING}")


@pytest.mark.parametrize(
    "text",
    [
        "Unknown sort_key: 'surname'.",
        "Wrong password: please try again",
        "No row has the key ab12cd34ef56gh.",
    ],
)
def test_a_tools_advice_reaches_the_policy_as_it_was_written(text):
    assert mask_message(text, for_policy=True) == text


def test_plain_words_are_never_taken_for_secrets(monkeypatch):
    monkeypatch.setenv("SORT_KEY", "created_at")
    settings = {"stop_token": "finished", "eos_token": "<|im_end|>", "sort_key": "created_at"}
    assert mask_settings(settings) == settings
    assert mask("job finished, by created_at") == "job finished, by created_at"


def test_keys_in_headers_code_and_sentences_are_hidden():
    key = "zz99yy88xx77ww66"
    assert key not in mask_message(f"401 for key {key}")
    assert key not in mask_code(f'KEY = "{key}"\nHEADERS = {{"Authorization": "Bearer {key}"}}')
    headers = {"headers": {"Authorization": f"Bearer {key}", "x-api-key": f"{key}1"}, "hf_token": f"{key}2"}
    assert key not in str(saved := mask_settings(headers)) and unmask_settings(saved) == headers


def test_a_secret_of_plain_words_is_still_one_where_its_place_says_so(monkeypatch):
    mask_settings({})
    monkeypatch.setenv("SHOP_API_KEY", "open_sesame_now")
    assert "sesame" not in mask("It refused open_sesame_now.")
    assert "marmalade" not in mask_settings("mcp:env SHOP_KEY=marmalade server") + mask("Bad: marmalade")
