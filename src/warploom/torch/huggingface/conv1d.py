"""GPT-2's linear layer, whose weight is stored the other way round."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from warploom.operators.matmul.torch_op import matmul
from warploom.torch.layers import suits


class WarploomConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        if suits(x, self.weight.T, self.bias, []):
            return matmul(x, self.weight, bias=self.bias)
        return super().forward(x)
