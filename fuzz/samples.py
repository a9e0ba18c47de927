"""A sample of each text format that primkey reads, as seeds for the fuzzers."""

SAMPLE_TEXTS = (
    "primkey_verbose,v1,rms_norm,4x64,axis:1 eps:1e-06,src:bf16:ab:128x1 dst:f8_e4m3:ab "
    "residual:bf16:ba weight:f32,attr-scales:dst:3:e8m0:1x32:dynamic_mx "
    "attr-post-ops:binary_select:f32:host_scalar:cond:boolean:2+prelu:2:f16,forward_inference",
    "primkey_verbose,v1,batch_norm,2x20x3,eps:0,src:f32:aBc16b:padding=0x12x1:offset=4 "
    "dst:s8:abc:extra=1//0.5 running:f32,attr-fpmath:bf16:true attr-rounding-mode:dst:stochastic "
    "attr-zero-points:src0:0:s8:host_scalar attr-post-ops:sum:2:3:u8+dw:k3s1p1:s8 "
    "attr-dropout:abc:s64:1:0 attr-gpu:128:1,forward_training",
    "onednn_verbose,v1,17.5,primitive,exec,cpu,group_normalization,ref:any,forward_inference,"
    "src:f32::blocked:acdb::f0 dst:s8:a:blocked:acdb::f0,attr-scales:src0:0:f32+dst:0:f32 "
    "attr-post-ops:eltwise_swish:1+binary_add:f32:3:abcd,flags:CH,g4mb2ic16ih5iw6,0.41",
    "dnnl_verbose,exec,cpu,batch_normalization,jit:avx2,backward,data_f32:p:blocked:aBcd8b:f0 "
    "diff_f32:p:blocked:aBcd8b:f0,post_ops:'eltwise_relu:0.5;';,flags:GS,mb1ic12ih7iw7,0.3",
    "--lnorm --dir=FWD_I,BWD_DW --dt=f32:s8 --tag=abx:any --flags=,CHM --ss_dt=bf16 # note\n"
    "--attr-scales=src:common:64+dst:mx --attr-post-ops=select:f32.2.abx:3+\\\n"
    'linear:1e+2:-1 --attr-dropout=0.5:1:abx --inplace=true 8x2x64_n"a*2" --reset 3x5',
    "--mb=3 --flags=GA --tag=nChw16c --attr-zero-points=dst:common:3 mb2_ic16_ih4eps0.5_nx",
    "0:PASSED __REPRO: --gnorm --attr-post-ops=mul:f32:per_oc:axb g2ic8id3",
    "MIOpen(HIP): Command [LogCmdBNorm] ./bin/MIOpenDriver bnormfp16fp32 -n 2 -c 3 -D 2 -H 4 -W 5 "
    "-m 1 --forw 1 -b 0 -s 1 -r 1 --layout NDHWC",
    "layernormbfp16 -X 2x3x8 -o 1 -m 1 -e 1e-6\ngroupnormfp32 -n 2 -c 6 -W 4 -g 3 -m 0 -F 1",
)
