"""Small programs on trainers that we did not write. ``python -m tests.launch.on_trainers NAME…``

Each prints a digest of its weights, and the trainer's own count of steps and its own losses.
"""

import hashlib
import json
import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


def table():
    x = torch.randn(256, 8)
    return x, x[:, :3].argmax(1)


def network():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))


def on_skorch():
    from skorch import NeuralNetClassifier

    options = {"batch_size": 32, "max_epochs": 2, "lr": 0.1, "verbose": 0}
    net = NeuralNetClassifier(network(), criterion=nn.CrossEntropyLoss, **options).fit(*table())
    losses = [loss for epoch in net.history[:, "batches", :, "train_loss"] for loss in epoch]
    return net.module_, len(losses), losses


def on_ignite():
    from ignite.engine import Events, create_supervised_trainer

    model, losses = network(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: losses.append(trainer.state.output)
    )
    state = trainer.run(DataLoader(TensorDataset(*table()), 32, shuffle=True), max_epochs=2)
    return model, state.iteration, losses


def on_stable_baselines(name, steps, **options):
    import stable_baselines3

    task = "Pendulum-v1" if name == "SAC" else "CartPole-v1"
    agent = getattr(stable_baselines3, name)("MlpPolicy", task, seed=0, **options).learn(steps)
    return agent.policy, agent._n_updates, None


def ppo():
    return on_stable_baselines("PPO", 192, n_steps=64, batch_size=64, n_epochs=4)


def dqn():
    return on_stable_baselines("DQN", 160, learning_starts=100)


def sac():
    return on_stable_baselines("SAC", 112, learning_starts=100, batch_size=32)


def on_geometric():
    from torch_geometric.datasets import KarateClub
    from torch_geometric.nn import GCN

    graph, model, losses = KarateClub()[0], GCN(34, 16, 2, 4, dropout=0.2), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(12):
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(graph.x, graph.edge_index), graph.y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return model, 12, losses


def on_pyro():
    import pyro
    from pyro.infer import SVI, Trace_ELBO
    from pyro.infer.autoguide import AutoNormal

    def model(x):
        mean = pyro.sample("mean", pyro.distributions.Normal(0.0, 10.0))
        with pyro.plate("data", len(x)):
            pyro.sample("x", pyro.distributions.Normal(mean, 1.0), obs=x)

    guide, x = AutoNormal(model), torch.randn(32) + 3
    inference = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
    return guide, 12, [inference.step(x) for _ in range(12)]


def on_trl(name, rows, **options):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = {word: n for n, word in enumerate(["[PAD]", "[EOS]", *"abcdefgh"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[PAD]"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="[PAD]", eos_token="[EOS]"
    )
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=10, **sizes)).save_pretrained(
        "model"
    )
    arguments = getattr(trl, f"{name}Config")(
        "out",
        max_steps=6,
        logging_steps=1,
        gradient_accumulation_steps=2,
        use_cpu=True,
        bf16=False,
        learning_rate=1e-3,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{name}Trainer")(
        "model", args=arguments, train_dataset=data, processing_class=tokenizer, **options
    )
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    return trainer.model, trainer.state.global_step, losses


def text():
    return " ".join("abcdefgh"[n] for n in torch.randint(8, (6,))) + " "


def sft_with_lora():
    from peft import LoraConfig

    return on_trl("SFT", [{"text": text()} for _ in range(96)], peft_config=LoraConfig())


def dpo():
    return on_trl(
        "DPO", [{"prompt": text(), "chosen": "a b", "rejected": text()} for _ in range(96)]
    )


def on_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            losses.append((loss := F.cross_entropy(self.net(batch[0]), batch[1])).item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module, losses = Module(), []
    module.net = network()
    trainer = lightning.Trainer(max_epochs=2, barebones=True)
    trainer.fit(module, DataLoader(TensorDataset(*table()), 32))
    return module, trainer.global_step, losses


def on_accelerate():
    from accelerate import Accelerator

    accelerator, model, losses = Accelerator(gradient_accumulation_steps=2), network(), []
    parts = model, torch.optim.AdamW(model.parameters()), DataLoader(TensorDataset(*table()), 16)
    model, optimizer, loader = accelerator.prepare(*parts)
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := F.cross_entropy(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return model, 8, torch.tensor(losses).view(8, 2).mean(1).tolist()


PROGRAMS = [
    on_skorch,
    on_ignite,
    ppo,
    dqn,
    sac,
    on_geometric,
    on_pyro,
    on_accelerate,
    on_lightning,
    sft_with_lora,
    dpo,
]

if __name__ == "__main__":
    found = {}
    for program in PROGRAMS:
        if program.__name__ in sys.argv[1:] or not sys.argv[1:]:
            torch.manual_seed(0)
            model, steps, losses = program()
            weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
            found[program.__name__] = hashlib.sha256(weights).hexdigest(), steps, losses
    print(json.dumps(found))
