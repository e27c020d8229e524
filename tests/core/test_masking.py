import pytest

from reflectgym import InputError
from reflectgym.masking import expand, mask, mask_message, mask_settings, unmask_settings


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
    monkeypatch.setenv("SHOP_TOKEN", "abc123def456")
    monkeypatch.setenv("DB_PASSWORD", "password")
    assert mask("The password: swordfish, abc123def456") == "The password: swordfish, ${SHOP_TOKEN}"


def test_a_variable_that_is_not_set_is_named():
    with pytest.raises(InputError, match="NO_SUCH_THING"):
        expand("server --key ${NO_SUCH_THING}")
