<mujoco model="cartpole">
  <compiler angle="radian"/>
  <option timestep="0.01">
    <flag contact="disable"/>
  </option>
  <worldbody>
    <geom name="rail" type="capsule" fromto="-1.6 0 0 1.6 0 0" size="0.01"/>
    <body name="cart">
      <joint name="slide" type="slide" axis="1 0 0" range="-1.5 1.5" damping="0.1"/>
      <geom type="box" size="0.1 0.06 0.04" mass="1"/>
      <body name="pole">
        <joint name="hinge" axis="0 1 0" damping="0.002"/>
        <geom type="capsule" fromto="0 0 0 0 0 0.8" size="0.02" mass="0.2"/>
        <site name="tip" pos="0 0 0.8"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="slide" gear="15" ctrlrange="-1 1"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0"/>
  </keyframe>
</mujoco>
