"""Runs the tests in another processor's precision: UPTURN_TEST_PRECISION=bfloat16 or float32."""

import os

import torch


def pretend():
    if precision := os.environ.get("UPTURN_TEST_PRECISION"):
        has_bfloat16 = {"bfloat16": True, "float32": False}[precision]
        torch.cpu._is_avx512_bf16_supported = lambda: has_bfloat16
