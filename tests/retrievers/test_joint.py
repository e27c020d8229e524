import pytest
import torch

from reflectgym.retrievers.trained import DenseBranch
from reflectgym.trainers.retriever.model import (
    Batch,
    CodeGenerator,
    JointModel,
    codebook_statistics,
    contrastive_loss,
)


def losses_and_parts(weight):
    torch.manual_seed(0)
    model = JointModel(
        DenseBranch(16, 20, 12),
        temperature=0.1,
        calibration_weight=0.3,
        generative_weight=weight,
        levels=3,
        codes=4,
    )
    queries, tools = torch.nn.functional.normalize(torch.randn(24, 16)).split(12)
    parts = {
        "query encoder": model.dense.query_encoder,
        "tool encoder": model.dense.tool_encoder,
        "rqvae": model.rqvae,
        "generator": model.generator,
    }
    tokens = list(torch.randint(20, (12, 3)))
    return model(Batch(queries, tokens, tools, torch.eye(12).bool(), torch.arange(12))), parts


def reached(loss, parts):
    loss.backward()
    # The bag of tokens starts at zero, so the weights after it get their first gradient a step later.
    return {
        name
        for name, part in parts.items()
        if all(
            p.grad is not None and p.grad.any() for key, p in part.named_parameters() if key != "widen.weight"
        )
    }


def test_gradient_reaches_all_four_parts():
    losses, parts = losses_and_parts(0.5)
    assert reached(losses["loss"], parts) == set(parts)
    generative = losses["generative"] + losses["reconstruction"] + losses["commitment"]
    assert torch.isclose(
        losses["loss"], losses["contrastive"] + 0.3 * losses["calibration"] + 0.5 * generative
    )


def test_the_generative_branch_alone_trains_both_encoders():
    losses, parts = losses_and_parts(0.5)
    assert reached(losses["generative"] + losses["reconstruction"], parts) == set(parts)


def test_a_weight_of_zero_is_dense_only():
    losses, parts = losses_and_parts(0.0)
    assert reached(losses["loss"], parts) == {"query encoder", "tool encoder"}


def test_a_gold_tool_is_never_its_querys_negative():
    logits = torch.tensor([[9.0, 1.0, 2.0]])
    each = [-logits[0, [gold, 2]].log_softmax(0)[0] for gold in (0, 1)]
    assert contrastive_loss(logits, torch.tensor([[True, True, False]])) == pytest.approx(sum(each) / 2)
    assert contrastive_loss(logits, torch.ones(1, 3).bool()) == 0


def test_the_generator_is_a_distribution_over_code_sequences():
    # A generator that could see the codeword that it predicts would not sum to 1.
    sequences = torch.cartesian_prod(*[torch.arange(4)] * 3)
    surprise = CodeGenerator(8, 3, 4)(torch.randn(1, 8).expand(64, 8), sequences)
    assert (-surprise.sum(1)).exp().sum().item() == pytest.approx(1, abs=1e-5)


def test_codebook_statistics():
    codes = torch.tensor([[0, 1], [0, 1], [0, 2], [3, 0]])
    assert codebook_statistics(codes, 4) == {"codebook_use_1": 0.5, "codebook_use_2": 0.75, "collisions": 0.5}
