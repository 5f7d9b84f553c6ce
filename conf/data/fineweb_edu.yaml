# Educational web text: https://huggingface.co/datasets/HuggingFaceFW/fineweb-edu
name: fineweb_edu
sources:
  fineweb_edu:
    hub: HuggingFaceFW/fineweb-edu
    subset: sample-100BT
    size_bytes: 450B
