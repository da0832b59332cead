"""Small `transformers` models with random weights, for each way of reaching the attention."""

import torch
import transformers as tf

_STAGES = ["stage2", "stage3", "stage4"]
_NARROW = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
_DECODER = {
    "d_model": 32,
    "num_queries": 10,
    "num_labels": 3,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
_REAL_TIME = {
    **_DECODER,
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [8, 16, 16],
    "decoder_in_channels": [32] * 3,
}


def _backbone(stages=_STAGES):
    return tf.ResNetConfig(**_NARROW, out_features=stages)


def deformable_detr():
    return tf.DeformableDetrModel(tf.DeformableDetrConfig(backbone_config=_backbone(), **_DECODER))


def d_fine(**options):
    options = {**_REAL_TIME, "decoder_n_points": [3, 6, 3], "lqe_hidden_dim": 8, **options}
    return tf.DFineForObjectDetection(tf.DFineConfig(backbone_config=_backbone(), **options))


def rt_detr_v2(**options):
    config = tf.RTDetrV2Config(backbone_config=_backbone(), **_REAL_TIME, **options)
    return tf.RTDetrV2Model(config)


def mask2former():
    config = tf.Mask2FormerConfig(
        backbone_config=_backbone(["stage1", *_STAGES]),
        **dict.fromkeys(["feature_size", "mask_feature_size", "hidden_dim"], 32),
        **dict.fromkeys(["encoder_feedforward_dim", "dim_feedforward"], 32),
        **dict.fromkeys(["encoder_layers", "decoder_layers", "num_attention_heads"], 2),
        num_queries=10,
    )
    return tf.Mask2FormerModel(config)


def built(build, **options):
    """In float64, and with no layer left at the zeros that would hide its gradients."""
    torch.manual_seed(0)
    model = build(**options).double().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model
