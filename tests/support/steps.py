"""One training step of a small head, beside the dense reference."""

from dataclasses import replace

import pytest
import torch

from draftsmith.batch.packs import Sample, build_pack
from draftsmith.batch.states import OutputHead, States
from draftsmith.heads.loss import Objective
from tests.reference.dense import dense_loss
from tests.support.heads import SMALL, random_head, with_flags


class Step:
    """A head, a pack and made-up verifier states."""

    def __init__(self, conversations, flags=(), steps=3, dtype=torch.float32, device="cpu", window=None, compile=False):
        self.steps, self.device = steps, device
        self.head = random_head(replace(with_flags(SMALL, flags), sliding_window=window)).to(device)
        self.take(conversations)
        self.teacher = OutputHead(torch.randn(SMALL.vocab_size, SMALL.hidden_size).to(device) / 2)
        settings = {"steps": steps, "step_decay": 0.7, "temperature": 0.6}
        self.objective = Objective(self.head, self.teacher, **settings, dtype=dtype, compile=compile)

    def take(self, conversations):
        self.conversations, self.pack = conversations, build_pack(conversations).to(self.device)
        tokens, hidden = len(self.pack.input_ids), SMALL.hidden_size
        self.aux = torch.randn(tokens, 3 * hidden).to(self.device).requires_grad_()
        self.final, self.embeddings = torch.randn(2, tokens, hidden).to(self.device)
        self.head.zero_grad()
        return self

    def states(self):
        final = self.final[self.pack.chain_rows + 1]
        return States(self.aux, final, *self.teacher.summarise(final))

    def lean(self):
        return self.objective(self.pack, self.states(), self.embeddings)

    def dense(self):
        weights = {name: w.detach().cpu().double().requires_grad_() for name, w in self.head.named_parameters()}
        parts = (x.detach().cpu().double().split(self.pack.lengths) for x in (self.embeddings, self.aux, self.final))
        conversations = zip(*parts, (sample.answers for sample in self.conversations), strict=False)
        teacher_weight, draft_ids = self.teacher.weight.cpu().double(), self.head.draft_ids.cpu()
        loss = dense_loss(weights, self.head.spec, draft_ids, conversations, teacher_weight, self.steps, 0.7, 0.6)
        return loss, weights

    def assert_equal_to_dense(self, tolerance):
        lean, (dense, weights) = self.lean().total, self.dense()
        # A factor, because the chunked loss has made its gradient before it learns the incoming one.
        (lean * 0.3).backward()
        (dense * 0.3).backward()
        assert self.objective.compiled_step.fault is None  # or the plain path would have answered
        assert lean.item() == pytest.approx(dense.item(), rel=tolerance, abs=1e-6)
        for name, weight in self.head.named_parameters():
            wanted = weights[name].grad
            assert (weight.grad.cpu() - wanted).norm() <= tolerance * wanted.norm() + 1e-5, name


def two_conversations(length=40):
    tokens = [token % SMALL.vocab_size for token in range(length)]
    return [Sample(tokens, [(5, 12), (20, length)]), Sample(tokens[:9], [(1, 9)])]
