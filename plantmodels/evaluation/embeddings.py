"""A trained model's embeddings of encoded images, for comparing the images with each other."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from plantmodels.common.parallel import map_in_threads
from plantmodels.data.decoding.decoder import decode_square
from plantmodels.inference.ood_detector import get_class_tokens
from plantmodels.inference.trained_model import TrainedModel
from plantmodels.networks.ea_hfa.transformer_head import TransformerHead
from plantmodels.networks.frozen_transformer import get_embedding


def embed_images(model: TrainedModel, files: Iterable[bytes]) -> Iterator[np.ndarray]:
    """Yield a float16 unit vector for each of `files`.

    It is the class token of the model's frozen transformer, or else the network's embedding.
    """

    def embed_batch(pixels: Tensor) -> tuple[Tensor]:
        if isinstance(model.network, TransformerHead):
            return (get_class_tokens(get_embedding(model.load_frozen_features(pixels))),)
        return (F.normalize(model.run_network(pixels).embedding.float()),)

    images = map_in_threads(lambda data: decode_square(data, model.decode_spec), files)
    while chunk := list(islice(images, model.chunk_size)):
        (embeddings,) = model.map_batches(embed_batch, chunk)
        yield from embeddings.half().numpy()
