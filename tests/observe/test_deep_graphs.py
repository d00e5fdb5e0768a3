"""A graph that we have followed must not overflow the stack when it is freed, however deep."""

from tests.helpers import python

# A small stack shows the crash on a few thousand nodes.
PROGRAM = """
import threading, torch, lightning_glorot as lg
from torch import nn

class Chain(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        for _ in range(4000):
            x = x * 1.0
        return x

def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with lg.watch(model, optimizer, every_n_steps=9, strict=True):
        model(x)  # No loss uses this pass.
        for _ in range(2):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

def run():
    train(Chain(4, 4), torch.randn(8, 4))
    gru = nn.GRU(2, 2)  # One call makes all of its graph.
    lg.diagnose(gru, torch.randn(1500, 2, 2), lambda model, x: model(x)[1].square().mean())
    print("It has survived.")

train(nn.Linear(4, 4), torch.randn(8, 4))  # Imports need a deep stack too.
threading.stack_size(2**19)
threading.Thread(target=run).start()
"""


def test_a_deep_graph_is_freed_without_a_crash():
    assert "It has survived." in python("-c", PROGRAM).stdout
