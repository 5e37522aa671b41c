"""`tl_ext/intrinsics` is a link to `intrinsics/`. find_packages follows it, so that it ships as `tl_ext.intrinsics`."""

from setuptools import find_packages, setup

setup(packages=find_packages(include=["tl_ext*"]), py_modules=["tl_ext_vllm"])
