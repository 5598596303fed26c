"""An exact solver of the linear assignment problem, whose inner loops compile to vector instructions.

Bertsekas's auction algorithm with epsilon scaling estimates the columns' dual variables, or prices. Shortest augmenting
paths (Jonker and Volgenant, 1987) then find the optimum from them. Both count in integers, and find a minimum together
with its column by packing the column index into the low bits of the cost.
"""

import numpy as np

from sedfbda.compiled import compiled

INDEX_BITS = 16
MAX_SIZE = 2**INDEX_BITS
ASSIGNED_FLAG = MAX_SIZE  # above the index, so that of equally near columns a free one is the minimum
TAG_BITS = INDEX_BITS + 1
COST_BITS, AUCTION_COST_BITS = 42, 28
AUCTION_SHIFT = TAG_BITS + COST_BITS - AUCTION_COST_BITS
AUCTION_EPSILONS = tuple(2 ** (AUCTION_COST_BITS - power) for power in (7, 9, 11, 13, 15))
INFINITY = 2**62


def solve_assignment(cost: np.ndarray) -> np.ndarray:
    """Each row's column, (n,), in the assignment that minimizes the sum of `cost`, (n, n).

    The costs are resolved to 2^-42 of their range.

    Raises:
        FloatingPointError: If a cost is NaN or infinite.
    """
    if len(cost) > MAX_SIZE:
        raise ValueError(f"An assignment problem can have at most {MAX_SIZE} rows, got {len(cost)}.")
    validate_finite_cost(cost)
    if len(cost) < 2:
        return np.zeros(len(cost), np.int64)
    fine_cost, coarse_cost = _quantize_costs(np.ascontiguousarray(cost))
    prices = _run_auction(coarse_cost).astype(np.int64) << AUCTION_SHIFT
    return _augment_shortest_paths(fine_cost, prices)


def validate_finite_cost(cost: np.ndarray) -> None:
    if not np.isfinite(cost).all():
        raise FloatingPointError("A transport cost is NaN or infinite: training has diverged.")


@compiled
def _quantize_costs(cost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Non-negative integer costs with the same optimum: int64 above TAG_BITS zero bits, and int32 for the auction."""
    size = len(cost)
    column_means = np.zeros(size)
    for row in range(size):
        for column in range(size):
            column_means[column] += cost[row, column] * (1 / size)

    row_offsets, spreads = np.zeros(size), np.zeros(size)
    for row in range(size):
        row_offsets[row] = cost[row, 0] - column_means[0]
        for column in range(size):
            spreads[column] = max(spreads[column], abs(cost[row, column] - column_means[column] - row_offsets[row]))

    spread = spreads.max() or 1.0
    fine_cost, coarse_cost = np.empty((size, size), np.int64), np.empty((size, size), np.int32)
    for row in range(size):
        for column in range(size):
            fraction = (cost[row, column] - column_means[column] - row_offsets[row] + spread) * (0.5 / spread)
            # The mantissa of a double in [2, 4) is a fixed-point number. Unlike a cast to int64, this vectorizes.
            mantissa = np.float64(2 + max(fraction, 0.0)).view(np.int64) & (2**52 - 1)
            fine_cost[row, column] = mantissa >> (51 - COST_BITS) << TAG_BITS
            coarse_cost[row, column] = mantissa >> (51 - AUCTION_COST_BITS)
    return fine_cost, coarse_cost


@compiled
def _run_auction(cost: np.ndarray) -> np.ndarray:
    """Near-optimal prices, (n,). A row raises its cheapest column's price to that of its second, and takes it over."""
    size = len(cost)
    prices, keys = np.zeros(size, np.int32), np.empty(size, np.int32)
    index_mask = np.int32(2 ** int(np.ceil(np.log2(size))) - 1)
    for epsilon in AUCTION_EPSILONS:
        owners = np.full(size, -1)
        for bidder in range(size):
            while bidder >= 0:
                cheapest = np.int32(2**31 - 1)
                for column in range(size):
                    keys[column] = key = np.int32((cost[bidder, column] + prices[column]) & ~index_mask | column)
                    cheapest = min(cheapest, key)
                margin = np.uint32(2**32 - 1)
                for column in range(size):
                    margin = min(margin, np.uint32(keys[column] - cheapest - 1))  # the cheapest one wraps around
                column = int(cheapest & index_mask)
                prices[column] += margin + epsilon
                bidder, owners[column] = owners[column], bidder
        prices -= prices.min()
    return prices


@compiled
def _augment_shortest_paths(cost: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """Assign one row after another along a shortest path, by Dijkstra's algorithm. `prices` are updated in place."""
    size = len(cost)
    assigned_columns, owners, predecessors = np.full(size, -1), np.full(size, -1), np.empty(size, np.int64)
    tags, keys, tagged_prices = np.arange(size), np.empty(size, np.int64), np.empty(size, np.int64)
    visited_columns, distances = np.empty(size, np.int64), np.empty(size, np.int64)
    for free_row in range(size):
        for column in range(size):
            keys[column], tagged_prices[column] = INFINITY, prices[column] + tags[column]
        row, row_distance, visited_count = free_row, 0, 0
        while row >= 0:
            nearest = INFINITY
            for column in range(size):
                key = row_distance + cost[row, column] + tagged_prices[column]
                predecessors[column] = row if key < keys[column] else predecessors[column]
                keys[column] = min(key, keys[column])
                nearest = min(nearest, keys[column])
            column, distance = nearest & (MAX_SIZE - 1), nearest >> TAG_BITS << TAG_BITS
            visited_columns[visited_count], distances[visited_count] = column, distance
            visited_count += 1
            keys[column], tagged_prices[column] = INFINITY, INFINITY + INFINITY // 2
            row = owners[column]
            row_distance = distance - cost[row, column] - prices[column]

        for index in range(visited_count):
            prices[visited_columns[index]] += distance - distances[index]
        tags[column] |= ASSIGNED_FLAG
        while column >= 0:
            owners[column] = row = predecessors[column]
            column, assigned_columns[row] = assigned_columns[row], column
    return assigned_columns
