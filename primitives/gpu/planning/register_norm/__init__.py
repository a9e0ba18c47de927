"""Plans the register norm kernel, which holds each reduction group in one block's registers."""
