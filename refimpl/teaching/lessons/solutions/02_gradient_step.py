def bias_gradient(dz):
    return dz.sum(axis=0)
