"""Double DQN in NumPy: a small network, its gradient and Adam. Nothing here knows of the service."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

LAYERS = (4, 64, 64, 2)
PARAMETERS = sum((inputs + 1) * outputs for inputs, outputs in pairwise(LAYERS))
LEARNING_RATE = 1e-3
TARGET_RATE = 0.01
# Roughly the range of each observation while the pole stands.
OBS_SCALE = np.array([2.4, 2.0, 0.2, 2.0], np.float32)


class QNetwork:
    """A perceptron whose layers are views of one flat vector, so that a policy is a single tensor."""

    def __init__(self, weights: Floats) -> None:
        self.weights = np.array(weights, np.float32)
        self.layers: list[tuple[Floats, Floats]] = []
        rest = self.weights
        for inputs, outputs in pairwise(LAYERS):
            matrix, bias, rest = np.split(rest, [inputs * outputs, (inputs + 1) * outputs])
            self.layers.append((matrix.reshape(inputs, outputs), bias))

    def __reduce__(self) -> tuple[Any, ...]:
        return QNetwork, (self.weights,)  # pickled one by one, the layers would no longer be views

    @classmethod
    def random(cls, rng: np.random.Generator) -> "QNetwork":
        network = cls(np.zeros(PARAMETERS, np.float32))
        for matrix, _ in network.layers:
            matrix[:] = rng.normal(0, len(matrix) ** -0.5, matrix.shape)
        return network

    def activations(self, obs: Floats) -> list[Floats]:
        """Returns each layer's input, and then the action values."""
        values = [obs / OBS_SCALE]
        for matrix, bias in self.layers[:-1]:
            values.append(np.maximum(values[-1] @ matrix + bias, 0))
        matrix, bias = self.layers[-1]
        return [*values, values[-1] @ matrix + bias]

    def values(self, obs: Floats) -> Floats:
        return self.activations(obs)[-1]

    def act(self, obs: Floats) -> NDArray[np.int64]:
        actions: NDArray[np.int64] = self.values(obs).argmax(axis=1)
        return actions

    def gradient(self, activations: list[Floats], slope: Floats) -> Floats:
        """Returns the gradient by the weights, given the loss's gradient by the action values."""
        parts: list[Floats] = []
        for (matrix, _), inputs in zip(self.layers[::-1], activations[-2::-1], strict=True):
            parts += [slope.sum(axis=0), (inputs.T @ slope).ravel()]
            slope = (slope @ matrix.T) * (inputs > 0)
        return np.concatenate(parts[::-1])


def mirror_half(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Swaps left and right in every other row, which CartPole cannot tell from the original.

    Without this, some runs settle on drifting off one side of the track, and never see how to turn back.
    """
    mirrored = np.arange(len(batch["action"])) % 2
    sign = (1 - 2 * mirrored[:, np.newaxis]).astype(np.float32)
    observations = {name: sign * batch[name] for name in ("obs", "next_obs")}
    return {**batch, **observations, "action": batch["action"] ^ mirrored}


class Learner:
    """Trains a QNetwork with Adam on the squared TD error, against a target network that trails it."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.online = QNetwork.random(rng)
        self._steps = 0
        self._target = QNetwork(self.online.weights)
        self._mean, self._square = np.zeros(PARAMETERS), np.zeros(PARAMETERS)

    def learn(self, batch: Mapping[str, Any]) -> Floats:
        """Takes one step on a batch of n-step transitions, and returns their absolute TD errors."""
        batch = mirror_half(batch)
        rows, actions = np.arange(len(batch["action"])), batch["action"]
        ahead = self._target.values(batch["next_obs"])[rows, self.online.act(batch["next_obs"])]
        activations = self.online.activations(batch["obs"])
        errors: Floats = activations[-1][rows, actions] - (batch["reward"] + batch["_discount"] * ahead)

        slope = np.zeros_like(activations[-1])
        slope[rows, actions] = batch["_weight"] * errors / len(rows)
        self._descend(self.online.gradient(activations, slope))
        self._target.weights += TARGET_RATE * (self.online.weights - self._target.weights)
        return np.abs(errors)

    def _descend(self, gradient: Floats) -> None:
        self._steps += 1
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.001 * (gradient**2 - self._square)
        mean, square = self._mean / (1 - 0.9**self._steps), self._square / (1 - 0.999**self._steps)
        self.online.weights -= LEARNING_RATE * mean / (np.sqrt(square) + 1e-8)
