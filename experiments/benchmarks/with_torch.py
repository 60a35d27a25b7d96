"""The workloads in PyTorch: fused Adam, channels-last convolutions, and tensors instead of a DataLoader."""

import dataclasses
import functools
import sys

import measurement
import torch
import workloads
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GRAPH_BLOCK_STEPS = 1024


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


def build_sequential(layer_specs, shape):
    layers = []
    for spec in layer_specs:
        layers.append(build_layer(spec, shape))
        shape = workloads.compute_output_shape(spec, shape)
    return nn.Sequential(*layers)


def build_layer(spec, shape):
    return {
        "dense": lambda: nn.Linear(shape[-1], spec.size, spec.bias),
        "conv": lambda: nn.Conv2d(
            shape[-1],
            spec.size,
            spec.kernel_size,
            spec.stride,
            spec.kernel_size // 2,
            1,
            spec.groups,
            spec.bias,
        ),
        "norm": lambda: (nn.BatchNorm1d if len(shape) == 1 else nn.BatchNorm2d)(shape[-1]),
        "relu": nn.ReLU,
        "pool": lambda: nn.MaxPool2d(2),
        "dropout": lambda: nn.Dropout(spec.size),
        "flatten": lambda: Lambda(lambda x: x.permute(0, 2, 3, 1).flatten(1)),
        "mean": lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        "embedding": lambda: nn.Embedding(spec.row_count, spec.size, sparse=True),
        "residual": lambda: Residual(
            build_sequential(spec.body, shape), build_sequential(spec.shortcut, shape)
        ),
        "repeat": lambda: build_sequential(spec.body * spec.size, shape),
    }[spec.kind]()


class Recurrent(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.embedding = nn.Embedding(workload.vocabulary_size, workload.embedding_size)
        self.rnn = getattr(nn, workload.kind.upper())(
            workload.embedding_size, workload.width, workload.layer_count, batch_first=True
        )
        self.head = nn.Linear(workload.width, workload.vocabulary_size)

    def forward(self, x):
        return self.head(self.rnn(self.embedding(x))[0])

    def decode_step(self, ids, carry):
        y, carry = self.rnn(self.embedding(ids), carry)
        return self.head(y[:, -1]), carry


class Block(nn.Module):
    def __init__(self, width, head_count):
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, cache=None):
        query, *key_value = self.qkv(x).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        key_value = (
            [torch.cat(tensors, 2) for tensors in zip(cache, key_value, strict=True)] if cache else key_value
        )
        y = nn.functional.scaled_dot_product_attention(query, *key_value, is_causal=not cache)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x), key_value


class Transformer(nn.Module):
    def __init__(self, workload):
        super().__init__()
        self.embedding = nn.Embedding(workload.vocabulary_size, workload.width)
        self.positions = nn.Embedding(workload.context_length, workload.width)
        self.blocks = nn.ModuleList(
            Block(workload.width, workload.head_count) for _ in range(workload.layer_count)
        )
        self.head = nn.Sequential(
            nn.LayerNorm(workload.width), nn.Linear(workload.width, workload.vocabulary_size)
        )

    def forward(self, x):
        x = self.embedding(x) + self.positions.weight[: x.shape[1]]
        for block in self.blocks:
            x = block(x)[0]
        return self.head(x)

    def decode_step(self, ids, caches):
        cached_length, caches = (caches[0][0].shape[2], caches) if caches else (0, [None] * len(self.blocks))
        x = self.embedding(ids) + self.positions.weight[cached_length : cached_length + ids.shape[1]]
        for index, block in enumerate(self.blocks):
            x, caches[index] = block(x, caches[index])
        return self.head(x[:, -1]), caches


def build_model(workload):
    if isinstance(workload, workloads.LanguageWorkload):
        return (Transformer if workload.kind == "transformer" else Recurrent)(workload)
    model = build_sequential(workload.layer_specs, workload.shape)
    if len(workload.shape) == 3:
        return nn.Sequential(Lambda(lambda x: x.permute(0, 3, 1, 2)), model).to(
            memory_format=torch.channels_last
        )
    for parameter in model.parameters() if workload.layer_specs[0].kind == "repeat" else ():
        parameter.data *= workloads.DEEP_INIT_SCALE
    return model


def compute_loss(model, x, y):
    return nn.functional.cross_entropy(model(x).flatten(0, -2), y.flatten())


def pad_vocabulary(workload):
    """Pad the vocabulary with unused classes, because cuBLAS's fast kernels need aligned sizes."""
    is_unaligned = isinstance(workload, workloads.LanguageWorkload) and workload.vocabulary_size % 8
    return (
        dataclasses.replace(
            workload, vocabulary_size=workload.vocabulary_size + -workload.vocabulary_size % 128
        )
        if is_unaligned
        else workload
    )


def capture_graph(step, batch_size):
    """Capture `step(indices)` as a CUDA graph, and return a function that replays it for each batch."""
    block = torch.zeros(GRAPH_BLOCK_STEPS, batch_size, dtype=torch.long, device=DEVICE)
    index, graph = torch.zeros(1, dtype=torch.long, device=DEVICE), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # compiling and tuning must precede the capture
        for _ in range(3):
            step(block[0])
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        loss = step(block.index_select(0, index)[0])
        index += 1

    def replay(batch_indices):
        for indices in batch_indices.split(GRAPH_BLOCK_STEPS):
            block[: len(indices)] = indices
            index.zero_()
            for _ in range(len(indices)):
                graph.replay()
        return loss

    return replay


def make_trainer(workload, x, y):
    uses_graph = measurement.has_option("graph")
    model = build_model(pad_vocabulary(workload) if DEVICE == "cuda" else workload).to(DEVICE)
    x, y = torch.from_numpy(x).to(DEVICE), torch.from_numpy(y).to(DEVICE)
    optimizer_classes = {"const_step": torch.optim.SGD, "adagrad": torch.optim.Adagrad}
    optimizer_class = optimizer_classes.get(
        workload.optimizer_name, functools.partial(torch.optim.Adam, fused=True, capturable=uses_graph)
    )
    optimizer = optimizer_class(model.parameters(), workloads.LEARNING_RATE)
    uses_bfloat16 = measurement.has_option("bfloat16")
    autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=uses_bfloat16, cache_enabled=not uses_graph)
    loss_function = torch.compile(compute_loss) if measurement.has_option("compiled") else compute_loss

    def step(indices):
        optimizer.zero_grad()
        with autocast:
            loss = loss_function(model, x[indices], y[indices])
        loss.backward()
        optimizer.step()
        return loss.detach()

    def run_eager_steps(batch_indices):
        for indices in batch_indices:
            loss = step(indices)
        return loss

    run_steps = capture_graph(step, workload.batch_size) if uses_graph else run_eager_steps

    def train(steps):
        model.train()
        run_steps(
            torch.from_numpy(measurement.sample_batch_indices(len(x), workload.batch_size, steps)).to(DEVICE)
        ).item()

    def predict(x, batch_size):
        model.eval()
        with torch.inference_mode(), autocast:
            return torch.cat(
                [model(x_batch.to(DEVICE)).float().cpu() for x_batch in torch.from_numpy(x).split(batch_size)]
            ).numpy()

    return train, predict


def make_sampler(workload):
    """Return a sampler. Like `nn.generate`, it refills a full transformer cache from the most recent half."""
    model = build_model(workload).to(DEVICE).eval()

    @torch.inference_mode()
    def sample(length):
        ids, carry, cached_length = [torch.zeros(1, 1, dtype=torch.long, device=DEVICE)], None, 0
        for _ in range(length):
            count = 1
            if workload.kind == "transformer" and cached_length == workload.context_length:
                carry, cached_length, count = None, 0, workload.context_length // 2
            logits, carry = model.decode_step(torch.cat(ids[-count:], 1), carry)
            cached_length += count
            ids.append(torch.multinomial(logits.softmax(-1), 1))
        return torch.cat(ids, 1).cpu()

    return sample


def fit_digits(train, validation, epochs, learning_rate, seed):
    torch.manual_seed(seed)
    (x, y), (validation_x, validation_y) = (map(torch.from_numpy, split) for split in (train, validation))
    model = build_sequential(workloads.SWEEP_WORKLOAD.layer_specs, workloads.SWEEP_WORKLOAD.shape)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    for _ in range(epochs):
        model.train()
        for indices in torch.randperm(len(x)).split(workloads.SWEEP_WORKLOAD.batch_size):
            optimizer.zero_grad()
            compute_loss(model, x[indices], y[indices]).backward()
            optimizer.step()
        with torch.no_grad():
            accuracy = (model.eval()(validation_x).argmax(1) == validation_y).float().mean().item()
    return accuracy


if __name__ == "__main__":
    # XLA also flushes denormals. Without this, Adam's decaying moments slow PyTorch down.
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")  # JAX uses TF32 there too
    torch.backends.cudnn.benchmark = True
    measurement.main(sys.modules[__name__])
