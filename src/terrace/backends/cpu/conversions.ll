; Conversions to and from f16, which LLVM calls where the CPU has no instruction for them.
; The system's own libraries have them only if they are recent. All round to nearest, ties to even.

define float @__extendhfsf2(half %x) {
  %bits16 = bitcast half %x to i16
  %bits = zext i16 %bits16 to i32
  %magnitude = and i32 %bits, u0x7FFF
  %sign16 = and i32 %bits, u0x8000
  %sign = shl i32 %sign16, 16
  %shifted = shl i32 %magnitude, 13
  %normal = add i32 %shifted, u0x38000000 ; The exponents' biases differ by 112.
  %special = or i32 %shifted, u0x7F800000
  %steps = sitofp i32 %magnitude to float
  %tiny_value = fmul float %steps, 0x3E70000000000000 ; 2^-24
  %tiny = bitcast float %tiny_value to i32
  %is_tiny = icmp ult i32 %magnitude, u0x400
  %is_special = icmp uge i32 %magnitude, u0x7C00
  %finite = select i1 %is_tiny, i32 %tiny, i32 %normal
  %unsigned = select i1 %is_special, i32 %special, i32 %finite
  %signed = or i32 %unsigned, %sign
  %result = bitcast i32 %signed to float
  ret float %result
}

define half @__truncsfhf2(float %x) {
  %bits = bitcast float %x to i32
  %magnitude = and i32 %bits, u0x7FFFFFFF
  %high = lshr i32 %bits, 16
  %sign = and i32 %high, u0x8000
  %rebiased = sub i32 %magnitude, u0x38000000
  %rounded = call i32 @shift_to_nearest(i32 %rebiased, i32 13)
  %normal = call i32 @llvm.umin.i32(i32 %rounded, i32 u0x7C00)
  ; Floats beside 0.5 are as far apart as f16's denormals, so this addition does the rounding.
  %absolute = bitcast i32 %magnitude to float
  %aligned = fadd float %absolute, 0.5
  %aligned_bits = bitcast float %aligned to i32
  %tiny = sub i32 %aligned_bits, u0x3F000000
  %is_tiny = icmp ult i32 %magnitude, u0x38800000
  %is_nan = icmp ugt i32 %magnitude, u0x7F800000
  %number = select i1 %is_tiny, i32 %tiny, i32 %normal
  %unsigned = select i1 %is_nan, i32 u0x7E00, i32 %number
  %signed = or i32 %unsigned, %sign
  %narrow = trunc i32 %signed to i16
  %result = bitcast i16 %narrow to half
  ret half %result
}

define half @__truncdfhf2(double %x) {
  %odd = call float @round_to_odd(double %x)
  %result = call half @__truncsfhf2(float %odd)
  ret half %result
}

define internal i32 @shift_to_nearest(i32 %bits, i32 %places) alwaysinline {
  %kept = lshr i32 %bits, %places
  %parity = and i32 %kept, 1
  %one = shl i32 1, %places
  %half = lshr i32 %one, 1
  %below_half = sub i32 %half, 1
  %bias = add i32 %below_half, %parity
  %biased = add i32 %bits, %bias
  %result = lshr i32 %biased, %places
  ret i32 %result
}

; Of the two floats around an inexact x, the one whose last bit is set. Rounding that to a narrower
; type gives what rounding x would, where the nearest float may land on a false tie.
define internal float @round_to_odd(double %x) alwaysinline {
  %nearest = fptrunc double %x to float
  %back = fpext float %nearest to double
  %bits = bitcast float %nearest to i32
  %size = call double @llvm.fabs.f64(double %x)
  %back_size = call double @llvm.fabs.f64(double %back)
  %overshot = fcmp ogt double %back_size, %size
  %inexact = fcmp one double %back, %x
  %step = zext i1 %overshot to i32
  %sticky = zext i1 %inexact to i32
  %toward_zero = sub i32 %bits, %step
  %odd = or i32 %toward_zero, %sticky
  %result = bitcast i32 %odd to float
  ret float %result
}
