def recover(kernel_delta, bias_delta):
    label = bias_delta.argmin()  # the only negative one
    return kernel_delta[:, label] / bias_delta[label], label
