# One array task for each job, on the cluster's default partition.

# docs/config.md lists the keys. For your own cluster, put a file like this one in my_conf/launcher/, and add
# --config-dir my_conf.
name: slurm
partition: null
account: null
qos: null
gpu_type: null  # as in --gres=gpu:h100:1
cpu_partition: null  # for tokenizing and fitting, where the GPU partition refuses jobs without a GPU
setup: []  # such as [module load cuda]
options: []  # such as [--constraint=nvlink]
