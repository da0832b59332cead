"""Time a whole Deformable DETR from `transformers`, before and after `swap_attention`.

It has the published model's shape and random weights, so nothing is downloaded.
"""

import argparse
import time

import torch
import transformers

from roikernels.torch.transformers import swap_attention


def build(layers, device):
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(out_features=["stage2", "stage3", "stage4"])
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone, encoder_layers=layers, decoder_layers=layers
    )
    return transformers.DeformableDetrForObjectDetection(config).to(device).eval()


def predict(model, pictures):
    with torch.no_grad():
        return model(pixel_values=pictures).logits.cpu()


def train(model, pictures):
    outputs = model(pixel_values=pictures)
    model.zero_grad()
    (outputs.logits.square().mean() + outputs.pred_boxes.mean()).backward()
    return model.model.input_proj[0][0].weight.grad.cpu()  # which has passed every layer


def timed(step, repeats, *arguments):
    """The result and the best time, after a first call that compiles."""
    result, times = step(*arguments), []
    for _ in range(repeats):
        start = time.perf_counter()
        step(*arguments)
        times.append(time.perf_counter() - start)
    return result, min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--size", type=int, nargs=2, default=(480, 640), help="height and width")
    parser.add_argument("--layers", type=int, default=6, help="of each half, from 2")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    model = build(args.layers, args.device)
    given = args.repeats, model, torch.rand(1, 3, *args.size, device=args.device)

    before = {step: timed(step, *given) for step in (predict, train)}
    print(f"swapped {swap_attention(model)} layers")
    for step, (want, slow) in before.items():
        got, fast = timed(step, *given)
        difference = (got - want).abs().max() / want.abs().max()
        print(
            f"{step.__name__}: {slow:.3f} s before, {fast:.3f} s after, {slow / fast:.2f} times as "
            f"fast; results differ by {difference:.1e}"
        )


if __name__ == "__main__":
    main()
