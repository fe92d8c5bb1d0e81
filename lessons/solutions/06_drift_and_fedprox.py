def proximal_gradient(g, w, server_w, strength):
    return g + strength * (w - server_w)
