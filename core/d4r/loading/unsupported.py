"""Tells the families that d4r does not run by a name that only their checkpoints have."""

from collections.abc import Container

_EXPORTS = "Its ONNX export may run"
ATTENDS = "It has attention, so an ONNX export would not run either"
_OTHER = "It is no network of the kind that d4r runs"

_FAMILIES = {
    "layers.0.residual_group.blocks.0.attn.logit_scale": ("Swin2SR", ATTENDS),
    "layers.0.residual_group.layers.0.attn_win.proj.bias": ("ATD", ATTENDS),
    "layers.0.residual_group.hf_blocks.0.attn.temperature": ("CRAFT", ATTENDS),
    "layers.0.blocks.0.attn.stripe_attn.attn_transform1.logit_scale": ("GRL", ATTENDS),
    "groups.0.blocks.0.attn.bias": ("FDAT", ATTENDS),
    "m_tail.0.weight": ("SCUNet", ATTENDS),
    "encoder_level3.0.attn.temperature": ("Restormer", ATTENDS),
    "decoderlayer_2.blocks.0.norm1.weight": ("Uformer", ATTENDS),
    "UFONE.0.ITLs.0.attn.temperature": ("DITN", ATTENDS),
    "B1.body.1.transformer_body.0.blocks.0.attn.local.pointwise_prenorm_1.weight": ("DCTLSA", ATTENDS),
    "body.encoder.layers.0.self_attn.in_proj_weight": ("IPT", ATTENDS),
    "body.0.estimator.conv2.bias": ("Retinexformer", ATTENDS),
    "mid_attn.layers.0.0.to_out.weight": ("AuraSR", ATTENDS),
    "idx_pred_layer.1.weight": ("CodeFormer", ATTENDS),
    "encoder.down.0.block.0.norm1.weight": ("RestoreFormer", ATTENDS),
    "refine_net.0.0.weight_u": ("DDColor", ATTENDS),
    "stylegan_decoder.style_mlp.1.weight": ("GFPGAN", _OTHER),
    "model.model.1.bn_l.running_mean": ("LaMa", _OTHER),
    "synthesis.first_stage.conv_first.conv.resample_filter": ("MAT", _OTHER),
    "encoders.0.0.attgamma": ("KBNet", _OTHER),
    "middle_ups.0.0.weight": ("M3SNet", ATTENDS),
    "middle_blks.0.sca.1.weight": ("NAFNet", _EXPORTS),
    "qf_pred.0.res.0.weight": ("FBCNN", _EXPORTS),
    "dd_embed.0.weight": ("MM-RealSR", _EXPORTS),
    "feats.0.layers.0.ccm.ccm.2.weight": ("SAFMN BCIE", _EXPORTS),
    "body.0.global_block.ffn.gate.weight": ("SeemoRe", _EXPORTS),
    "blocks.0.blocks.0.conv.dwconv_hw.bias": ("MoESR", _EXPORTS),
    "stage3_orsnet.orb1.body.0.body.2.weight": ("MPRNet", _EXPORTS),
    "body.0.body.0.dau_mid.body.0.weight": ("MIRNet2", _EXPORTS),
}


def refusal(names: Container[str]) -> str | None:
    found = next((each for name, each in _FAMILIES.items() if name in names), None)
    return found and f"it is a checkpoint of {found[0]}, which d4r does not run. {found[1]}"
