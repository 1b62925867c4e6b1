import pytest
import tensorly
import torch
from sklearn import decomposition
from tensorly.decomposition import partial_tucker

from selfhealing import InputError
from selfhealing.api.control import Site
from selfhealing.plugins.embeddings.pca import PCA
from selfhealing.plugins.embeddings.tucker import Tucker

SITE = Site("layer", (3, 4), 5, feature_axis=1)


def states(site=SITE, count=300):
    """Far from zero, with a decaying spectrum in each mode."""
    values = torch.randn(count, site.positions, site.features, dtype=torch.float64)
    values *= torch.linspace(0.2, 2, site.positions)[:, None] * torch.linspace(
        0.2, 2, site.features
    )
    return values + 1000 + torch.randn(site.positions, site.features)


def fitted(embedding, data, site=SITE):
    fit = embedding.start(site)
    for batch in data.split(37):
        fit.update(batch)
    return fit.projection(1.0)


@pytest.mark.parametrize(("options", "components"), [({"rank": 4}, 4), ({"variance": 0.8}, 0.8)])
@pytest.mark.parametrize(("over", "width"), [("state", 60), ("features", 5)])
def test_streamed_pca_equals_scikit_learns(options, components, over, width):
    data = states()
    rows = data.reshape(-1, width).numpy()
    peer = decomposition.PCA(components, svd_solver="full").fit(rows)
    expected = torch.tensor(peer.inverse_transform(peer.transform(rows))).reshape(data.shape)
    projection = fitted(PCA(over=over, **options), data)
    torch.testing.assert_close(projection(data), expected, rtol=0, atol=1e-7)
    channels_first = data.mT.contiguous().mT
    torch.testing.assert_close(projection(channels_first), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("site", "ranks"), [(SITE, (6, 3)), (Site("wide", (33, 34), 4, feature_axis=1), (6, 6, 3))]
)
def test_streamed_tucker_equals_tensorlys_hosvd(site, ranks):
    data = states(site, 60)
    whole = (data - data.mean(0)).reshape(
        60, *(site.grid if len(ranks) == 3 else [-1]), site.features
    )
    modes = list(range(1, whole.ndim))
    (_, factors), _ = partial_tucker(whole.numpy(), list(ranks), modes, n_iter_max=0, init="svd")
    kept = tensorly.tenalg.multi_mode_dot(whole.numpy(), [f @ f.T for f in factors], modes)
    expected = torch.tensor(kept).reshape(data.shape) + data.mean(0)
    found = fitted(Tucker(rank=(6, 3)), data, site)(data)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
    assert tensorly.get_backend() == "numpy"


def test_the_dissertations_threshold_counts_singular_values():
    data = states()
    values = torch.linalg.svdvals((data - data.mean(0)).reshape(-1, 5))
    expected = int((values.cumsum(0) < 0.85 * values.sum()).sum()) + 1
    projection = fitted(Tucker(variance=0.85, measure="singular-values"), data)
    assert projection.bases[1].shape[1] == expected
    assert fitted(Tucker(variance=0.85), data).bases[1].shape[1] < expected


@pytest.mark.parametrize("embedding", [PCA, Tucker])
def test_the_extreme_ranks_give_the_mean_and_the_identity(embedding):
    data = states()
    torch.testing.assert_close(fitted(embedding(rank=0), data)(data), data.mean(0).expand_as(data))
    torch.testing.assert_close(fitted(embedding(rank=999), data)(data), data)


def test_a_state_too_large_for_a_basis_is_refused():
    with pytest.raises(InputError, match="limit is 8192"):
        PCA(over="state").start(Site("layer", (32, 32), 64))
