import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tensortree.data.order import BatchOrder


@given(st.integers(1, 60), st.integers(1, 80), st.integers(1, 4), st.integers(0, 9))
def test_batch_order_visits_each_row_once_per_epoch(row_count, batch_size, epochs, start_step):
    order = BatchOrder(row_count, batch_size, [0])
    step_count = order.get_step_after_epochs(0, epochs)
    indices = order.get_indices(0, step_count)
    assert (
        indices.shape == (step_count, min(row_count, batch_size)) and indices[:-1].size < epochs * row_count
    )
    assert (
        np.sort(indices.ravel()[: epochs * row_count].reshape(epochs, row_count)) == np.arange(row_count)
    ).all()
    assert order.get_step_after_epochs(
        order.get_step_after_epochs(0, 1), epochs
    ) == order.get_step_after_epochs(0, epochs + 1)
    assert (
        BatchOrder(row_count, batch_size, [0]).get_indices(start_step, 2)
        == order.get_indices(0, start_step + 2)[start_step:]
    ).all()
