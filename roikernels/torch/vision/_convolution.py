"""Holds deformable convolution with the signatures and parameters of `torchvision.ops`."""

import torch
from torch import Tensor, nn

from roikernels._inputs import limits, options
from roikernels._inputs.convolution import read_steps
from roikernels._ops.window_call import Sizes
from roikernels.torch._export.script import scripted_as
from roikernels.torch._modules import Configured
from roikernels.torch._ops import convolution


def _scripted(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: tuple[int, int] = (1, 1),
    padding: tuple[int, int] = (0, 0),
    dilation: tuple[int, int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    result: Tensor = torch.ops.roikernels.deformable_conv2d_forward(
        input, offset, weight, bias, mask, stride, padding, dilation
    )
    return result.contiguous()


@scripted_as(_scripted)
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1, 1),
    padding: Sizes = (0, 0),
    dilation: Sizes = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """Run `roikernels.deformable_conv2d` with torchvision's arguments.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> x, offset = torch.ones(1, 2, 3, 4), torch.zeros(1, 18, 1, 2)
    >>> vision.deform_conv2d(x, offset, torch.ones(1, 2, 3, 3)).tolist()
    [[[[18.0, 18.0]]]]
    """
    steps = stride, padding, dilation
    return convolution.convolve(input, offset, weight, bias, mask, steps).contiguous()


class DeformConv2d(Configured):
    """Runs `deform_conv2d` as a module, which is called with `(input, offset, mask=None)`.

    It loads the state dict of torchvision's, and draws the same first parameters from a seed.

    Examples
    --------
    >>> import torch, roikernels.torch.vision as vision
    >>> layer = vision.DeformConv2d(4, 6, 3, padding=1)
    >>> layer(torch.rand(1, 4, 8, 8), torch.zeros(1, 18, 8, 8)).shape
    torch.Size([1, 6, 8, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        groups = options.integer(groups, "groups", 1, limits.COORDINATE)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"in_channels and out_channels must be divisible by groups, got {in_channels}, "
                f"{out_channels} and {groups}"
            )
        stride, padding, dilation = read_steps(stride, padding, dilation)
        super().__init__(
            in_channels=in_channels,
            out_channels=out_channels,
            kernel_size=options.size(kernel_size, "kernel_size"),
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
        )
        self.weight = nn.Parameter(
            torch.empty(out_channels, in_channels // groups, *self.kernel_size)
        )
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters as a plain convolution does."""
        nn.Conv2d.reset_parameters(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        return deform_conv2d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )
