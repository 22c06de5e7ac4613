// The dropout masks of `dropout.rs`, bit for bit.
#pragma once

using Key = unsigned long long;

DEVICE Key branch(Key key, Key number) {
  Key z = key + (number + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
  return z ^ (z >> 31);
}

// The arguments that describe dropout. Without it, `row_keys` is null and `kept_scale` is 1.
#define DROPOUT_PARAMETERS const Key *row_keys, Key site, unsigned threshold, float kept_scale
#define DROPOUT_ARGUMENTS row_keys, site, threshold, kept_scale

struct Dropout {
  const Key* row_keys;
  Key site;
  unsigned threshold;
  float kept_scale;

  DEVICE Key mask(count row, int head) const { return branch(branch(row_keys[row], site), head); }

  DEVICE float factor(Key mask, int column) const {
    unsigned hash = static_cast<unsigned>(column) + static_cast<unsigned>(mask);
    hash = (hash ^ (hash >> 16)) * 0x7feb352du;
    hash = (hash ^ (hash >> 15) ^ static_cast<unsigned>(mask >> 32)) * 0x846ca68bu;
    return (hash ^ (hash >> 16)) < threshold ? 0 : kept_scale;
  }
};
