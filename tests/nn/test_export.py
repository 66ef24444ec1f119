"""Exporting is slow, so several layers are exported as one module."""

import onnxruntime
import pytest
import torch
from torch.export import Dim

from gaittorch.nn import WRSL, GaitEnergy, GaitNet, MultiscaleBlur, OrientedMotion, TransportLoss
from tests.helpers import seeded


class OnnxLayers(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.net, self.energy, self.blur = GaitNet(weights), GaitEnergy(), MultiscaleBlur((0, 30))
        gallery = torch.rand(9, 8, 10, generator=seeded()) * torch.logspace(0, -3, 10)
        self.head = WRSL(6, 4, temperature=0.5).fit(gallery, "abc" * 3)

    def forward(self, sequences, lengths):
        energy = self.energy(sequences, lengths)
        return self.net(sequences, lengths), self.blur(energy), self.head(energy)


class SolverLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.motion, self.loss = OrientedMotion(blur=1), TransportLoss(blur=2)

    def forward(self, sequences, lengths):
        return self.motion(sequences, lengths), self.loss(sequences, sequences.flip(3), lengths)


def make_batch(*lengths):
    sequences = torch.rand(len(lengths), max(lengths), 8, 10, generator=seeded())
    for sequence, length in zip(sequences, lengths, strict=True):
        sequence[length:] = torch.nan
    return sequences, torch.tensor(lengths)


def export_module(module, min_frames):
    count, frames = Dim("batch"), Dim("frames", min=min_frames)
    dynamic_shapes = ({0: count, 1: frames}, {0: count})
    return torch.export.export(module.eval(), make_batch(5, 4), dynamic_shapes=dynamic_shapes)


@pytest.mark.slow
def test_onnxruntime_matches_eager_for_any_batch_size_and_length(small_weights):
    layers = OnnxLayers(small_weights)
    assert len(layers.head.widths.unique()) > 1
    program = export_module(layers, 1)
    graph, model = program.module(), torch.onnx.export(program, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for sequences, lengths in (make_batch(9, 2, 6), make_batch(1)):
        expected = layers(sequences, lengths)
        torch.testing.assert_close(graph(sequences, lengths), expected)
        actual = session.run(None, {"sequences": sequences.numpy(), "lengths": lengths.numpy()})
        torch.testing.assert_close([*map(torch.from_numpy, actual)], expected, atol=1e-4, rtol=0)
    sequences, _ = make_batch(4, 4)
    for lengths in (torch.tensor([4, 5]), torch.tensor([-1, 4])):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            graph(sequences, lengths)
        actual = session.run(None, {"sequences": sequences.numpy(), "lengths": lengths.numpy()})
        expected = layers(sequences, lengths.clamp(0, 4))
        torch.testing.assert_close([*map(torch.from_numpy, actual)], expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_solver_layers_export_as_custom_operators():
    layers = SolverLayers()
    graph = export_module(layers, 3).module()
    for inputs in (make_batch(4, 2, 3), make_batch(3)):
        torch.testing.assert_close(graph(*inputs), layers(*inputs))
