"""The kernel families of the three problems. "plain" serves what "wgmma" cannot."""

from warploom.operators.moe.kernels import gradient, grouped_simt, grouped_wgmma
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
