"""The kernel families of the four problems. "plain" serves what "wgmma" cannot."""

from warploom.operators.moe.kernels import gradient, grouped_simt, grouped_wgmma
from warploom.operators.moe.kernels.backward import BackwardFamily
from warploom.operators.moe.kernels.layer import LayerFamily
from warploom.operators.moe.kernels.product import ProductFamily

PRODUCT_FAMILIES = {
    "wgmma": ProductFamily(grouped_wgmma),
    "plain": ProductFamily(grouped_simt),
}
GRADIENT_FAMILIES = {"wgmma": gradient, "plain": grouped_simt.GradientFamily()}
LAYER_FAMILIES = {
    "wgmma": LayerFamily(grouped_wgmma),
    "plain": LayerFamily(grouped_simt),
}
BACKWARD_FAMILIES = {
    "wgmma": BackwardFamily(grouped_wgmma, gradient),
    "plain": BackwardFamily(grouped_simt, grouped_simt.GradientFamily()),
}
