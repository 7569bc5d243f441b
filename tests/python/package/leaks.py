"""Ordinary transformers programs that leak, and two that do not. They know nothing of tallyalloc."""

import ctypes
import itertools
import sys
from pathlib import Path

if sys.argv[1] == "library_leaks":
    sys.path[1:1] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "real_jobs")]
    from host_kernels import HostKernels

import torch
import transformers

torch.set_num_threads(1)
SHAPE = dict(vocab_size=2048, hidden_size=64, num_hidden_layers=2, num_attention_heads=2, intermediate_size=256)
model = transformers.BertForMaskedLM(transformers.BertConfig(attn_implementation="eager", **SHAPE))


def batches():
    return (torch.randint(2048, (4, 32)) for _ in itertools.count())


def trainer(**options):
    data = [{"input_ids": it, "labels": it} for it in torch.randint(2048, (2000, 32))]
    quiet = dict(report_to=[], save_strategy="no", disable_tqdm=True, use_cpu=True)
    arguments = transformers.TrainingArguments("out", per_device_train_batch_size=4, **quiet, **options)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data, compute_metrics=lambda _: {})


def train_step(optimizer, tokens):
    output = model(input_ids=tokens, labels=tokens)
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return output.logits.detach()


def missing_no_grad():
    embeddings = []
    for tokens in batches():
        embeddings.append(model.bert(tokens).last_hidden_state[:, 0].mean(0))


def total_of_losses():
    total = 0
    for tokens in batches():
        total += model(input_ids=tokens, labels=tokens).loss


class Probe:
    def __init__(self, layer):
        self.outputs = {"x": []}
        layer.register_forward_hook(self.hook)

    def hook(self, layer, inputs, output):
        self.outputs["x"].append(output.detach())


def forgotten_hook():
    Probe(model.cls.predictions.decoder)
    trainer(max_steps=500).train()


def logits_in_evaluate():
    trainer(per_device_eval_batch_size=4).evaluate()


class Accuracy:
    def __init__(self):
        self.predictions = []

    def update(self, logits):
        self.predictions.append(logits.softmax(-1))


def metric_never_reset():
    optimizer, metric = torch.optim.AdamW(model.parameters()), Accuracy()
    for tokens in batches():
        metric.update(train_step(optimizer, tokens))


def library_leaks():
    runtime = ctypes.CDLL("libcudart.so.13")
    with HostKernels():
        optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0.1)
        for tokens in itertools.islice(batches(), 100):
            train_step(optimizer, tokens.cuda())
            if runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(4 << 20)) != 0:
                break
        model(input_ids=torch.randint(2048, (64, 32)).cuda())


def then_too_large_a_batch(each_step):
    optimizer = torch.optim.AdamW(model.parameters())
    for step, tokens in enumerate(itertools.islice(batches(), 60)):
        each_step(step, train_step(optimizer, tokens))
    print(sys.modules["tallyalloc"].growth())
    train_step(optimizer, torch.randint(2048, (64, 128)))


def healthy():
    then_too_large_a_batch(lambda *_: None)


def cache_that_fills():
    cache = {}
    then_too_large_a_batch(lambda step, logits: cache.setdefault(step % 20, logits))


globals()[sys.argv[1]]()
