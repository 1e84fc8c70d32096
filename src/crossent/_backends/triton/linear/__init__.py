"""The linear losses as three matmuls, with no pass over the logits.

Let z be a row of capped, tempered logits, and c a shift: the label's logit. The
first matmul's epilogue computes E = exp(z − c) from its float32 accumulator and stores it in
bfloat16, which has float32's range. No logit is rounded. With ρ = 1/ΣE, the probabilities are ρ·E,
so after the label's entry is replaced the gradient of the logits is diag(v)·E for a row scale v:

    grad_hidden = diag(v)·(E·weight)        grad_weight = Eᵀ·(diag(v)·hidden)

The upstream gradient, sample and class weights, z-loss and the temperature enter v and the label's
entry. The soft cap's derivative is a factor of E. Label smoothing and the entropy's gradient are
not multiples of E: they store (E·(α + β·ln E) − γ·class_weight)·softcap_derivative instead, from an
elementwise pass over E or from the epilogue of a repeated matmul.

The algebra of the loss is that of `_formulas.softmax`, with one tile of classes as a lane. A tile
reports its maximum and the sum of its other exponentials, and the loss is log1p of their merge. It
differs in the label's logit. That comes from a small matmul of its own, which need not round
identically, so a label within rounding of a clearly leading maximum is taken to be that maximum.

A row whose maximum is far above c would overflow E. Its shift becomes the maximum, and a second
launch, whose row count is otherwise 0, repeats the chunk. Counted rows are packed to the front and
every kernel reads their count from device memory, so ignored rows cost nothing and the host never
waits.

`schedule` decides when the two gradient matmuls run, and `driver` launches the kernels.
"""
