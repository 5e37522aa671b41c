"""`vllm serve MODEL --quantization tl_ext`. vLLM finds it through the module `tl_ext_vllm`."""
