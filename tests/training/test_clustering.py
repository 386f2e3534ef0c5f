"""The chunked search for the nearest centroids agrees with its plain form."""

import torch

from topicvae.training.clustering import POINT_CHUNK_SIZE, find_nearest_centroids


def test_nearest_centroids_maximize_the_biased_similarity():
    points, centroids = torch.randn(POINT_CHUNK_SIZE + 5, 6), torch.randn(7, 6)
    bias = torch.randn(len(points), len(centroids))
    assert find_nearest_centroids(points, centroids).equal((points @ centroids.T).argmax(1))
    assert find_nearest_centroids(points, centroids, bias).equal((points @ centroids.T + bias).argmax(1))
