"""Run generated graphs under TensorFlow's auto-clustering: `python -m support.tensorflow_clustering FOLDER COUNT`.

It is a process of its own because TensorFlow reads these flags once.
"""

import os
import sys
from pathlib import Path

import numpy as np

from support.clustering import X, generated
from tpusim.tf.graph.writer import serialize_graph


def main(folder, count):
    os.environ["TF_XLA_FLAGS"] = "--tf_xla_cpu_global_jit"
    os.environ["TF_CPP_VMODULE"] = "encapsulate_subgraphs_pass=1,build_xla_ops_pass=1"
    import tensorflow.compat.v1 as tf

    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    config.graph_options.optimizer_options.global_jit_level = tf.OptimizerOptions.ON_1
    for seed in range(count):
        graph, fetches = generated(seed)
        with tf.Graph().as_default(), tf.Session(config=config) as session:
            tf.import_graph_def(tf.GraphDef.FromString(serialize_graph(graph)), name="")
            os.environ["TF_DUMP_GRAPH_PREFIX"] = str(folder / "init")
            session.run("init")
            os.environ["TF_DUMP_GRAPH_PREFIX"] = str(folder / str(seed))
            for _ in range(2):
                values, _ = session.run([list(map(str, fetches)), "update"], {"x:0": X})
        np.save(folder / f"{seed}.npy", values)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
