"""A norm with a weight for each head acts on each token alone, whatever order it leaves in memory."""

import pytest

from tests.support.parity import Case, assert_parity

WIDE_HEADS = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
COHERE = Case("cohere", config={**WIDE_HEADS, "use_qk_norm": True, "num_hidden_layers": 2})


@pytest.mark.parametrize("method", ["ring", pytest.param("ulysses", marks=pytest.mark.sweep)])
def test_cohere_with_use_qk_norm(pool, method):
    assert_parity(pool, COHERE, f"cp=2,cp_method={method}")
