import pytest

from reflectgym.envs import make_env
from reflectgym.experiment.tiny import build_tiny


@pytest.mark.parametrize(("tools", "shape"), [(10, (2, 2)), (11, (3, 4))])
def test_the_model_is_deeper_only_where_tools_are_retrieved(tools, shape):
    config = build_tiny(make_env("toolworld", tools=tools, train_tasks=4))[0].config
    assert (config.num_hidden_layers, config.num_attention_heads) == shape


@pytest.mark.parametrize("paraphrase", [False, True])
def test_a_synonym_is_one_token_only_where_questions_have_them(paraphrase):
    _, tokenizer = build_tiny(make_env("toolworld", paraphrase=paraphrase, train_tasks=4))
    assert (tokenizer.tokenize("patisserie") == ["patisserie"]) == paraphrase
