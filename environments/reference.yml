# The peer: it defines the right answer, and the speed to beat on a CPU. The Python package is built and tested here too.
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch=2.13.*=cpu*
  - torchvision=0.28.*=cpu*  # transformers' Qwen processors need it
  - pip
  - pip:
      - diffusers==0.43.0
      - transformers==5.17.0
      - accelerate
      - comfy-kitchen==0.2.44
      - ftfy==6.3.1
      - gguf==0.19.0
      - peft==0.22.0
      - pillow==13.0.0  # It resizes the axes in another order than the older one that torchvision brings
      - protobuf
      - sentencepiece
      - nanobind==3.1.0
      - scikit-build-core
      # The tests' outside readers and clients.
      - httpx
      - onnxruntime
      - openai==3.76.1  # its calls for videos are deprecated
      - playwright
      - prometheus_client
      - pyarrow
      - pytest
      - tensorboard
