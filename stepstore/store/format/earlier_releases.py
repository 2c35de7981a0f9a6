"""What releases 1 and 2 left unsaid in their stores. It is filled in here, so that no other code knows a version."""

from collections.abc import Iterable

_UNSEALED_ARRAYS = {
    *("attn_out", "resid_mid", "mlp_out", "resid_post", "head_out", "embed", "mlp_hidden", "layer_embed"),
    *("query", "key", "logits", "top_token", "top_logit", "edit", "kept_resid_mid", "kept_resid_post"),
    *("token", "token_logit", "token_logprob", "end_prob", "norm_scale", "char_end"),
    *("answer_step", "completion", "finish_reason", "n_steps"),
}


def unsealed_arrays(members: Iterable[str]) -> list[str]:
    """Pick our arrays from the members of a group that has no seal to list them.

    The names are fixed, so that an array which a user added is never taken for one that we have introduced since.
    """
    return [name for name in members if name.removeprefix("prefill/") in _UNSEALED_ARRAYS or name == "layer"]
