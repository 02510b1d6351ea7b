"""FlashAttention, cuDNN's attention and the memory-efficient kernel, by the formula and in fp32."""

import torch


class _Call:
    """One call's arguments, as [batch, heads, positions, features] and with a key head for each query head."""

    def __init__(self, operator, given):
        assert given.get("cum_seq_q") is None or "scaled_dot" in operator.__name__, "packed rows are not modelled"
        self.given, self.is_flash = given, "flash" in operator.__name__
        self.has_heads_first = "scaled_dot" in operator.__name__ or "cudnn" in operator.__name__
        self.query = self.tensor("query")
        self.copies = self.query.size(1) // self.tensor("key").size(1)
        self.key, self.value = (self.tensor(name).repeat_interleave(self.copies, 1) for name in ("key", "value"))
        self.scale = given.get("scale") or self.query.size(3) ** -0.5

    def turned(self, tensor):
        return tensor if self.has_heads_first else tensor.transpose(1, 2)

    def first(self, *names):
        return next((self.given[name] for name in names if self.given.get(name) is not None), None)

    def tensor(self, *names):
        return self.turned(self.first(*names)).float()

    def scores(self):
        scores = self.query @ self.key.mT * self.scale
        if (bias := self.first("attn_bias", "bias")) is not None:
            scores += bias
        queries, keys = scores.shape[2:]
        # FlashAttention aligns the last query with the last key, and the others the first with the first.
        ahead = keys - queries if self.is_flash or self.first("custom_mask_type") == 2 else 0
        behind = torch.arange(ahead, ahead + queries).unsqueeze(1) - torch.arange(keys)
        left, right = self.first("window_size_left"), self.first("window_size_right")
        if self.first("is_causal", "custom_mask_type"):
            right = 0
        for distance, reach in ((behind, left), (-behind, right)):
            if reach is not None and reach >= 0:
                scores.masked_fill_(distance > reach, -torch.inf)
        return scores

    def kept(self, shape, seed):
        """What dropout multiplies the probabilities by."""
        if not (dropout := self.first("dropout_p")):
            return 1
        return (torch.rand(shape, generator=torch.Generator().manual_seed(int(seed))) >= dropout) / (1 - dropout)


def forward(operator, /, **given):
    call = _Call(operator, given)
    scores = call.scores()
    logsumexp = scores.logsumexp(3).nan_to_num(torch.nan, neginf=0)  # A row that sees nothing gives zeros.
    seed = torch.randint(2**62, ()) if given.get("dropout_p") else torch.tensor(0)
    weights = (scores - logsumexp.unsqueeze(3)).exp() * call.kept(scores.shape, seed)
    seeds = {"philox_seed": seed, "rng_state": seed.expand(2)}
    others = [seeds.get(result.name) for result in operator._schema.returns[2:]]
    return call.turned(weights @ call.value), logsumexp, *others


def backward(operator, /, **given):
    call = _Call(operator, given)
    scores, errors = call.scores(), call.tensor("grad_out", "grad_out_")
    logsumexp = given["logsumexp"].flatten(2)[..., : scores.size(2)]
    weights = (scores - logsumexp.unsqueeze(3)).exp()
    kept = call.kept(scores.shape, call.first("philox_seed", "rng_state").flatten()[0] if given["dropout_p"] else 0)
    of_scores = weights * (errors @ call.value.mT * kept - (errors * call.tensor("out")).sum(3, keepdim=True))
    of_copies = of_scores.mT @ call.query * call.scale, (weights * kept).mT @ errors
    of_key, of_value = (each.unflatten(1, (-1, call.copies)).sum(2) for each in of_copies)
    return *map(call.turned, (of_scores @ call.key * call.scale, of_key, of_value)), of_scores
